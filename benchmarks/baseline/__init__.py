"""FedAvg as it is usually written, without octfl, for the speed benchmarks."""
