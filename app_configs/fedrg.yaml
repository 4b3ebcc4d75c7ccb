format: 2
method: fedrg
definition:
  class: octfl.methods.published.fedrg.server:FedRg
  settings: octfl.methods.settings:FedRgSettings
  description: >-
    Learns features without labels first, then flags scans in the wrong clusters. It edits no label.
