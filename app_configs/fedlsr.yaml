# Federated averaging with local self-regularisation.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: fedlsr

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# The loss of the authors' code, or of their paper.
variant: code
