"""`concord-fast` with differential privacy: logistic regression by noisy gradient descent, without a label check."""
