# NOT RUN BY US. The OCT-FedSIR paper's protocol (arXiv 2609.14734) for its UIC data set.
# Its scans are not public, so bring your own ordered grades of retinopathy.
# docs/how-to/researcher/grids.md lists where the grid departs from the paper.
#   octfl bench paper-uic --data DATA --out results --dry-run
format: 2
description: The OCT-FedSIR paper's comparison, with its settings for the UIC scans.

config: paper-uic
methods: [oct-fedsir, spectral-pruning, rofl, fedcorr, fedavg]
splits: {sites: 20, alpha: [2, 0.5, 0.1], noisy_share: 0.6, test_share: 0.2}
noise:
  - {kind: symmetric, rate: [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
  - {kind: ordinal, rate: [0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
seeds: [0, 1, 2]
