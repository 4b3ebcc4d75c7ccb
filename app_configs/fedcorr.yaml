# Finds the noisy sites, and relabels them in stages.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: fedcorr

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# Sites whose labels are known to be right.
trusted_sites: []
