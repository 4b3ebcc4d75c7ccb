"""The shared Mahalanobis head, each site's personal one, and their scores."""
