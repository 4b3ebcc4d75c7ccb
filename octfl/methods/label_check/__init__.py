"""The label check: is a confusion table needed to explain a site's labels? See `docs/label-check.md`."""
