"""Self-training for `concord-fast`: the ridge fit is repeated with pseudo-labels for the unlabelled scans."""
