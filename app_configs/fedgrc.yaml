# Geometric consensus, a shared Mahalanobis head, and a personal head at each site.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: fedgrc

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# Above 0, each site keeps this share of its patients to score both heads on.
holdback: 0
