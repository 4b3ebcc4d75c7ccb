format: 2
method: fedlsr
definition:
  class: octfl.methods.baselines.robust_losses:FedLsr
  settings: octfl.methods.settings:FedLsrSettings
  description: >-
    Keeps two views of a scan in agreement, so that wrong labels are not memorised. It points out none.
