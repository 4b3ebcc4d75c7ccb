format: 2
method: evaluate
definition:
  class: octfl.methods.evaluate.server:Evaluate
  settings: octfl.methods.evaluate.settings:EvaluateSettings
  description: >-
    Scores a stored model at the sites, on patients that it has not seen. Trains nothing.
