"""The modules that run an exported model. They are copied into it."""
