# The OCT-FedSIR paper's protocol for the Wake Forest scans (arXiv 2609.14734).
# Atrophy or none. The data set is not public.
#   octfl data split DATA --out fed --sites 5 --alpha 0.5 --noisy-share 0.6 --noise asymmetric --rate 0.6
#   octfl simulate fed --config paper-wake-forest --out run
# The paper varies alpha over 2, 0.5 and 0.1, the noisy share from 0.6 to 0.9, and the kind and rate of noise.
format: 2
method: oct-fedsir

backbone: regnet_y_400mf
weights: imagenet
prepare: paper
image_size: 128
augment: [flip]
rounds: 100
batch_size: 128
learning_rate: 3.0e-4
weight_decay: 5.0e-4
rate_decay: 1
frozen_stages: 0
closed_form_head: false

identify: published
stage1_epochs: 5
stage1_learning_rate: 5.0e-5
stage1_weight_decay: 5.0e-2
principal_rank: null
