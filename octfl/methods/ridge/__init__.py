"""A federated ridge fit: ridge regression from frozen features to classes, computed from sums over the sites.

With x a scan's standardised features, w its weight and r its target, the coefficients are A⁻¹B, where
A = Σ w·xxᵀ + λI holds the second moments and B = Σ w·x rᵀ the class sums. A is pooled once. B can then be pooled for
any number of targets, and each site scores its scans as if their patient had been left out of the fit.

A user of the fit supplies the features, weights and targets in steps of its own, which put them into the site's
`SiteFit`. `FederatedRidge` drives the rest from the coordinator.
"""
