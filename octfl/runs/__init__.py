"""Running the coordinator under either engine, and writing the run's folder and summary."""
