# Every method on a light CNN, on the hardest data. It is kept small for one core, so methods with stages suffer.
#   octfl bench octdl --data OCTDL --out results
format: 2
description: Every method on OCTDL, with 40% of the labels moved to the next class at three sites of five.

settings: {image_size: 48, rounds: 8, evaluate_every: 4, identify: published}
splits: {sites: 5, alpha: 2, noisy_share: 0.6, test_share: 0.2}
noise: {kind: asymmetric, rate: 0.4}
seeds: [4]
methods: [
  concord-fast, label-check, fedavg, concord, fedned, oct-fedsir, fedcorr, fedelc, fednoro, rofl, sce, cafedcl, fedgrc,
  fedrg, tabasco, fedlsr, fedsir, spectral-pruning, fedprox, sage,
]
