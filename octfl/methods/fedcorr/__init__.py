"""FedCorr (Xu et al., CVPR 2022): finds noisy sites by the spread of their predictions, and relabels in stages."""
