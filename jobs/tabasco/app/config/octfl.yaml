format: 1
method: tabasco
