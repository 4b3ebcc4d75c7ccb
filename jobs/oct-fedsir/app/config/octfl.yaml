format: 1
method: oct-fedsir
check_backbone: dinov2-small
min_evidence: 5.0
min_noise_rate: 0.04
stage1_weight_decay: 0.0005
full_residual: true
relabel_margin: 0.2
