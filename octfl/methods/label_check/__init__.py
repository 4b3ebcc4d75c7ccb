"""The label check: it tests whether a noise matrix is needed to explain a site's labels, and corrects them if so."""
