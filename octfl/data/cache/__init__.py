"""Decoding each file once, and storing its pixels and features."""
