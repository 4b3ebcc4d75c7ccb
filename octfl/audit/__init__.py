"""The label store and its log. `docs/reference/audit-format.md` gives the format."""
