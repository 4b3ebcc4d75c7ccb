format: 2
method: cafedcl
definition:
  class: octfl.methods.published.cafedcl.server:Cafedcl
  settings: octfl.methods.settings:CafedclSettings
  description: >-
    Classifies by prototypes, weighting each site by its confidence in each class. For very skewed classes.
