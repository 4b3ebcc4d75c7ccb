"""Backbones, their weights, and the saved model."""
