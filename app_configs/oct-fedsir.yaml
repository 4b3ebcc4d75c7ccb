format: 2
method: oct-fedsir
definition:
  class: octfl.methods.published.fedsir.server:OctFedSir
  settings: octfl.methods.published.fedsir.settings:FedSirSettings
  description: >-
    Finds the noisy sites, and relabels their scans against the clean sites' classes as training goes on.
