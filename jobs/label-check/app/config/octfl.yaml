format: 1
method: label-check
