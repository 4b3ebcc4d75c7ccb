format: 1
method: fedprox
