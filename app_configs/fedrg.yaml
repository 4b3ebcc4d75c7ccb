# Pre-training without labels, then flags from the features' geometry.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: fedrg

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# The share of the rounds that train without labels.
pretraining_share: 0.3
