"""A model is an encoder and a head: their networks, their weights, and the saved model."""
