"""Preparing and augmenting scans for a network."""
