format: 2
method: concord
definition:
  class: octfl.methods.concord.fine_tuning:Concord
  settings: octfl.methods.label_check.settings:FineTuningSettings
  description: >-
    The label check, then federated training on the corrected labels.
