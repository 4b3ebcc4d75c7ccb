"""The job `evaluate`, which scores a stored model at the sites and trains nothing."""
