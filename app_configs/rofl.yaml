# Small-loss selection, shared class centroids and pseudo-labels.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: rofl

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# The share of each site's scans that is dropped for a large loss. Best near the true share of wrong labels.
forget_rate: 0.2
