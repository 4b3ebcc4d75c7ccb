# FedSIR, the forerunner of OCT-FedSIR.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: fedsir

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
identify: spectral

# The switches of the paper's ablations.
relabel: true
distill: true
logit_adjust: true
distance_aware: true
