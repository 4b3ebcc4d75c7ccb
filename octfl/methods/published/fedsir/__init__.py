"""OCT-FedSIR (Gholami et al., arXiv 2609.14734), FedSIR and spectral pruning."""
