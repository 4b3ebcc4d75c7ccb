"""Scoring a model over all sites, for the job `evaluate` and at the end of a training run.

Each site first scores its own cases. Five masked sums follow. The first two count patients, so that the sites can agree
on which cells are too small to report. The next two pool histograms of the scores, against which each site ranks its
cases. Those four totals are sealed for the sites. The fifth is the tally, which is all that the coordinator reads.
"""
