# The coordinator's own paths. A job carries none. Relative paths start from this file's folder.
format: 1

# Each run's checkpoint, metrics and TensorBoard events, in a folder named by the run's id.
runs: ../runs

# A data folder on which every round's model is scored. Without one, set "holdback" in the job.
test: null

# Where the test set is scored: auto, cpu or cuda:N.
device: auto

# Weight files, by the name that a job gives as "weights" or "check_weights". For "weights", an earlier run's folder
# or its model/ folder will do too.
# For example: {resnet18-copy: /srv/octfl/resnet18.safetensors, last-year: /srv/octfl/first/model}
weights: {}

# Folders of scans that belong to no site and no test set, by the name that a fedned job gives as "public_data".
public_data: {}

# Where the test set's decoded scans are kept. With null, under "runs".
cache: null
