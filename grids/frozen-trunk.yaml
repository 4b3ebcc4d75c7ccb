# The OCT-FedSIR paper's conditions (arXiv 2609.14734) at five sites, on a frozen trunk's cached features.
# Each block ends before the next begins, so a run that is stopped still gives a table of whole seeds.
#   octfl bench frozen-trunk --data DATA --out results --set threads=1
format: 2
description: The OCT-FedSIR paper's comparison and ablations, on a frozen trunk, with three noisy sites of five.

settings:
  backbone: frozen:dinov2-small
  identify: published
  batch_size: 64
  evaluate_every: 4
  secure_aggregation: false  # masks change a sum only by rounding, and would take as long as the training

variants:
  no-relabel: {method: oct-fedsir, relabel: false}
  no-distill: {method: oct-fedsir, distill: false}
  no-logit-adjust: {method: oct-fedsir, logit_adjust: false}
  no-distance-aware: {method: oct-fedsir, distance_aware: false}

methods: [oct-fedsir, fedsir, spectral-pruning, rofl, fedcorr, fedavg, concord-fast]
splits: {sites: 5, alpha: [2, 0.5, 0.1], noisy_share: 0.6, test_share: 0.2}
noise:
  - {kind: symmetric, rate: [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
  - {kind: asymmetric, rate: [0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}

blocks:
  - seeds: [0]
  - seeds: [0]
    methods: [no-relabel, no-distill, no-logit-adjust, no-distance-aware]
  - seeds: [1, 2]
