format: 2
method: rofl
definition:
  class: octfl.methods.baselines.rofl:Rofl
  settings: octfl.methods.settings:RoflSettings
  description: >-
    Drops the largest losses, and overrides labels far from their class's centroid. For noise at every site.
