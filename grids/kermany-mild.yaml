# Shows that every method learns with its defaults. docs/reference/benchmarks.md runs it on half of the scans.
#   octfl bench kermany-mild --data KERMANY --out results
format: 2
description: Every rival method with its defaults, on even sites with mild noise.

settings: {image_size: 64, rounds: 15, evaluate_every: 5}
splits: {sites: 5, alpha: 2, noisy_share: 0.6, test_share: 0.2}
noise: {kind: symmetric, rate: 0.4}
seeds: [0]
ceiling: false
methods: [tabasco, fedned, fedrg, fedgrc, cafedcl, rofl, fedcorr, fednoro, fedelc, fedlsr, sce, fedprox, fedavg]
