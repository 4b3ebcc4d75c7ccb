"""The published methods that octfl was built to run."""
