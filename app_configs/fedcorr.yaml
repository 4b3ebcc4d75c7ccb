format: 2
method: fedcorr
definition:
  class: octfl.methods.baselines.fedcorr.server:FedCorr
  settings: octfl.methods.settings:FedCorrSettings
  description: >-
    Finds the noisy sites, relabels them with a model trained at the others, then trains everywhere.
