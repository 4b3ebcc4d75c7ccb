OPTIONAL_STEPS = ["score_site"]  # TRANSITION
