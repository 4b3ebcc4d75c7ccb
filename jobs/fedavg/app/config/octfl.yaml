format: 1
method: fedavg
