"""The clinician's page: label edits beside the scans."""
