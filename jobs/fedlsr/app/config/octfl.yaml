format: 1
method: fedlsr
