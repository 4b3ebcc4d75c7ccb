format: 1
method: oct-fedsir
