format: 1
method: fedcorr
