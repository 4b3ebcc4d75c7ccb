# Every method on a light CNN, on Kermany's scans.
#   octfl bench kermany --data KERMANY --out results
format: 2
description: Every method and OCT-FedSIR's ablations on Kermany's scans, and six of the methods under three kinds of noise.

settings:
  image_size: 64
  rounds: 20
  evaluate_every: 2
  identify: published

splits: {sites: 5, alpha: 0.5, noisy_share: 0.6, test_share: 0.2}

variants:
  no-relabel: {method: oct-fedsir, relabel: false}
  no-distill: {method: oct-fedsir, distill: false}
  no-logit-adjust: {method: oct-fedsir, logit_adjust: false}
  no-distance-aware: {method: oct-fedsir, distance_aware: false}

blocks:
  - methods: [concord, oct-fedsir, fednoro, fedcorr, rofl, fedavg]
    noise:
      - {kind: [asymmetric, symmetric], rate: 0.6}
      - none
    seeds: [0, 1]
  - methods: [
      label-check, concord-fast,
      fedsir, spectral-pruning, fedrg, tabasco, fedgrc, cafedcl, fedprox, sce, fedelc, fedlsr, fedned,
      no-relabel, no-distill, no-logit-adjust, no-distance-aware,
    ]
    noise: {kind: asymmetric, rate: 0.6}
    seeds: [0]
