format: 1
method: rofl
