# The label check, then fine-tuning on the corrected labels from a head fitted in closed form.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: concord

rounds: 12
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 112
batch_size: 16
augment: [flip]
seed: 0

# Sites whose labels are known to be right.
trusted_sites: []
# The probability that another class needs before a label changes to it.
min_confidence: 0.7
