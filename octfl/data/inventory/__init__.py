"""Listing and checking the scans of a data folder."""
