"""The job `inventory`: what each site holds, before any training."""
