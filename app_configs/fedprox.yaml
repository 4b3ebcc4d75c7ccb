# Federated averaging, with each site held near the global model.
# Every setting is described in docs/reference.md. After an edit, run "make generated".
format: 1
method: fedprox

rounds: 20
backbone: resnet18-lite
weights: imagenet
prepare: retina
image_size: 80
batch_size: 16
augment: [flip]
seed: 0

# The strength of that hold.
proximal: 0.2
