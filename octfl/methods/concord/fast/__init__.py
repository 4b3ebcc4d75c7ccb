"""`concord-fast`: the label check, and its own classifier as the model."""
