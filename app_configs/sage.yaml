format: 2
method: sage
definition:
  class: octfl.methods.published.sage:Sage
  settings: octfl.methods.settings:SageSettings
  description: >-
    Trains on unlabelled scans too, by their sure predictions. For few labels; it believes every one.
