format: 2
method: fedsir
definition:
  class: octfl.methods.published.fedsir.server:FedSir
  settings: octfl.methods.published.fedsir.settings:FedSirSettings
  description: >-
    OCT-FedSIR's forerunner, with a plainer search for the noisy sites.
