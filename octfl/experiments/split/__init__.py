"""Splitting a data folder into sites, with known wrong labels."""
