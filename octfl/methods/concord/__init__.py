"""Concord: the label check, followed by a ridge classifier or by fine-tuning."""
