"""FedCorr (Xu et al., CVPR 2022): finds noisy sites by their predictions' intrinsic dimension, and relabels them."""
