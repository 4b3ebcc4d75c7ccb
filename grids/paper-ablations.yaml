# NOT RUN BY US. The OCT-FedSIR paper's four ablations (arXiv 2609.14734), over the conditions of paper-kermany.yaml.
#   octfl bench paper-ablations --data KERMANY --out results --dry-run
format: 2
description: OCT-FedSIR without each of its four parts, with the paper's settings for the Kermany scans.

config: paper-kermany
variants:
  no-relabel: {method: oct-fedsir, relabel: false}
  no-distill: {method: oct-fedsir, distill: false}
  no-logit-adjust: {method: oct-fedsir, logit_adjust: false}
  no-distance-aware: {method: oct-fedsir, distance_aware: false}
methods: [oct-fedsir, no-relabel, no-distill, no-logit-adjust, no-distance-aware]
splits: {sites: 30, alpha: [2, 0.5, 0.1], noisy_share: 0.6, test_share: 0.2}
noise:
  - {kind: symmetric, rate: [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
  - {kind: asymmetric, rate: [0.4, 0.5, 0.6, 0.7, 0.8, 0.9]}
seeds: [0, 1, 2]
