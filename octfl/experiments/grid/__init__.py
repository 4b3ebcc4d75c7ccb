"""Running methods side by side over splits, kinds of noise and seeds."""
