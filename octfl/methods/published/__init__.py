"""Published methods for noisy labels, class imbalance and unlabelled scans in federated learning."""
