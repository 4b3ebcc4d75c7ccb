format: 2
method: concord-fast
definition:
  class: octfl.methods.concord.fast.server:ConcordFast
  settings: octfl.methods.concord.fast.settings:FastSettings
  description: >-
    The label check, and its classifier as the model. One pass over the scans, and no training. Start here.
