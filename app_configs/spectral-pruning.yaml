format: 2
method: spectral-pruning
definition:
  class: octfl.methods.published.fedsir.server:SpectralPruning
  settings: octfl.methods.published.fedsir.settings:StageOneSettings
  description: >-
    Finds the noisy sites as OCT-FedSIR's paper does, and trains without them. A baseline.
