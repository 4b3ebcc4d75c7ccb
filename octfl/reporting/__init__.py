"""A run's metrics, figures and report. This package only reads a run."""
