format: 2
method: fedavg
definition:
  class: octfl.methods.baselines.fedavg:FedAvg
  settings: octfl.methods.common.settings:HeadFirstSettings
  description: >-
    Plain federated averaging, which believes every label. The baseline.
