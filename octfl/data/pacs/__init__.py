"""Mirroring a hospital's OCT scans from its PACS into a data folder."""
