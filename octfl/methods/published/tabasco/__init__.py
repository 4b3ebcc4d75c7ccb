"""TABASCO (Lu et al., ICCV 2023) at each site, with federated averaging between them."""
