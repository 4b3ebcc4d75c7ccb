from octfl.evaluation.wilson import Z, wilson  # noqa: F401  MOVING
