"""The one local training loop, losses, feature extraction, device and precision."""
