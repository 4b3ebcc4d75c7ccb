format: 2
method: fedgrc
definition:
  class: octfl.methods.published.fedgrc:FedGrc
  settings: octfl.methods.settings:FedGrcSettings
  description: >-
    Aligns the classes across sites, and gives each site a head of its own.
