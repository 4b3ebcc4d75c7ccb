"""Federated ridge regression on frozen features."""
