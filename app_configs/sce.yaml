format: 2
method: sce
definition:
  class: octfl.methods.baselines.robust_losses:Sce
  settings: octfl.methods.settings:SceSettings
  description: >-
    A loss that wrong labels sway less. Cheap protection from scattered errors, which it does not point out.
