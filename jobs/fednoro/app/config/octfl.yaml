format: 1
method: fednoro
