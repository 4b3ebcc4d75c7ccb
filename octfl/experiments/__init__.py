"""Splitting, simulated noise and simulations: the only code that sees true labels."""
