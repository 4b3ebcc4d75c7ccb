format: 2
method: fedprox
definition:
  class: octfl.methods.baselines.robust_losses:FedProx
  settings: octfl.methods.settings:FedProxSettings
  description: >-
    Holds each site near the global model. A baseline for sites that differ; it believes every label.
