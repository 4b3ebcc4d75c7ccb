format: 2
method: fedelc
definition:
  class: octfl.methods.baselines.fedelc:FedElc
  settings: octfl.methods.settings:FedElcSettings
  description: >-
    Finds the noisy sites, where soft labels are then learnt along with the model.
