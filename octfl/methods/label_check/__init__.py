"""The label check: does it take a noise matrix to explain a site's labels? See `docs/label-check.md`."""
