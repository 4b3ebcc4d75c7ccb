format: 1
method: fedsir
