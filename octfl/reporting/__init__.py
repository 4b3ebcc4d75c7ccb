"""What a run tells its readers: metrics, figures and the report. It only reads a run."""
