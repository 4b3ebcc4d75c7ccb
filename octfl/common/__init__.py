"""Errors, progress, random streams and text, which every package uses."""
