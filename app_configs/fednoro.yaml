format: 2
method: fednoro
definition:
  class: octfl.methods.baselines.fednoro:FedNoRo
  settings: octfl.methods.settings:FedNoRoSettings
  description: >-
    Finds the noisy sites, and has them lean on the global model. For skewed classes; it edits no label.
