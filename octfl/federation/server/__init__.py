"""The coordinator's side: the round loop, its requests to the sites, and checkpoints."""
