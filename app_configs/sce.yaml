# Federated averaging with symmetric cross entropy.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: sce

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# The weights of cross entropy and of its reverse.
forward_weight: 0.1
reverse_weight: 1.0
