"""FedRG (Wen et al., CVPR 2026): flags scans that lie in clusters unusual for their label."""
