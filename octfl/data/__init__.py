"""Finding, reading, preparing and caching scans; label tables; phantoms."""
