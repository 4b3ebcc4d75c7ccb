format: 1
method: spectral-pruning
