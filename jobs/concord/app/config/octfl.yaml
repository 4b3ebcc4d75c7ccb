format: 1
method: concord
