format: 2
method: label-check
definition:
  class: octfl.methods.label_check.method:LabelCheck
  settings: octfl.methods.label_check.settings:LabelCheckSettings
  description: >-
    Says which sites' labels are wrong, or that none are, and corrects them. Needs no training.
