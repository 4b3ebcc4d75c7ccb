"""The label store and its log. `docs/audit.md` gives the format."""
