format: 1
method: fedelc
