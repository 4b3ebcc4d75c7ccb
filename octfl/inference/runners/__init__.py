"""What runs an exported model. These modules are copied into it."""
