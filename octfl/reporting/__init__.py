"""What a run tells its readers: metrics, the summary and the model folder."""
