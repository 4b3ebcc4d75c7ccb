"""Atomic files, format versions and migrations."""
