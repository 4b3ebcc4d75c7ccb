"""What a run tells its readers: metrics, the summary, the model folder and the report."""
