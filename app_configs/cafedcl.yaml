# Class prototypes and models, averaged by each site's confidence.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: cafedcl

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# Top up each site's rare classes with scans from a small generator.
tail_augmentation: false
