"""Masks, noise and budgets: pure functions, with no knowledge of methods."""
