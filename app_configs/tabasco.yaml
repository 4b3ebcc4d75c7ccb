# TABASCO at each site, with federated averaging between them.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: tabasco

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# The weight, per class, of the loss on scans without a label.
unlabelled_weight: 2.5
