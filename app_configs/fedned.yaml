format: 2
method: fedned
definition:
  class: octfl.methods.baselines.fedned:FedNed
  settings: octfl.methods.settings:FedNedSettings
  description: >-
    Leaves out the models that are unsure, and learns from their mistakes. For a few sites that are very noisy.
