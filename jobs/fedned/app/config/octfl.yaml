format: 1
method: fedned
