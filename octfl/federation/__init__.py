"""Messages, the round loop, checkpoints, the site runtime and the in-process runner."""
