format: 2
method: tabasco
definition:
  class: octfl.methods.published.tabasco.training:Tabasco
  settings: octfl.methods.settings:TabascoSettings
  description: >-
    Withholds doubtful labels class by class, and learns from those scans unlabelled.
