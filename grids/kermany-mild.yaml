# A quick check that every rival method learns on a light CNN.
#   octfl bench kermany-mild --data KERMANY --out results
format: 2
description: Every rival method on even sites with mild noise.

settings: {image_size: 64, rounds: 15, evaluate_every: 5, identify: published}
splits: {sites: 5, alpha: 2, noisy_share: 0.6, test_share: 0.2}
noise: {kind: symmetric, rate: 0.4}
seeds: [0]
ceiling: false
methods: [tabasco, fedned, fedrg, fedgrc, cafedcl, rofl, fedcorr, fednoro, fedelc, fedlsr, sce, fedprox, fedavg]
