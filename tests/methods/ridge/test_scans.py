"""Which scans go into a fit's sums, alone and under masks."""

import numpy as np

from octfl.federation.privacy.gate import Gate
from octfl.federation.protocol.vector import Layout
from octfl.federation.server.aggregation import Sum
from octfl.methods.ridge.cohort import census_of
from octfl.methods.ridge.messages import PatientCounts
from octfl.methods.ridge.regression import patient_weights
from octfl.methods.ridge.scans import FitScans, patient_counts, shared_scans


def site(patients, census=None, slices=1):
    """The scans of a site with that many patients in each class, and their one-hot labels."""
    labels = np.repeat(np.arange(len(patients)), patients).repeat(slices)
    groups = np.arange(len(labels)) // slices
    shared = shared_scans(np.eye(len(patients), dtype=bool)[labels], groups, 5, census)
    scans = FitScans(np.arange(len(labels)), groups, patient_weights(groups), shared, 5, census)
    return scans, np.eye(len(patients))[labels]


def census(*sites, first_minimum=5):
    counts = {str(k): patient_counts(np.array(held), 5 if k else first_minimum) for k, held in enumerate(sites)}
    return census_of(Sum(counts, lambda: Layout(PatientCounts, Gate({"classes": 3}, {}), 0).add(counts.values())))


def test_many_slices_of_few_patients_stay_out():
    scans, one_hot = site([6, 4], slices=10)

    reported = scans.patients_by_class(scans.reportable(one_hot))

    assert scans.shared.tolist() == [True] * 60 + [False] * 40
    assert {c: (part.count, part.patients) for c, part in reported.items()} == {0: (60, 6)}


def test_weight_that_one_patients_slices_give_to_a_class_is_not_reported():
    scans, one_hot = site([6, 0], slices=10)
    targets = np.where((scans.groups == 0)[:, None], one_hot[:, ::-1], one_hot)
    np.testing.assert_allclose(scans.reportable(targets), one_hot)


def test_small_holdings_join_a_masked_sum_only_if_they_are_enough_by_themselves():
    held = [[9, 2, 9], [9, 2, 9], [1, 2, 0]]

    found = census(*held)

    assert (found.patients, found.pooled) == ([18, 6, 18], [False, True, False])
    assert site(held[2], found)[0].shared.tolist() == [False, True, True]
    assert census(*held, [9, 0, 0], first_minimum=7).pooled == [False] * 3


def test_a_site_that_adds_nothing_hides_nothing():
    assert census([50, 0, 0], [2, 0, 0], [2, 0, 0]) is None
    assert census([50, 0, 0], [2, 0, 0], [3, 0, 0]).patients == [55, 0, 0]


def test_with_fewer_than_three_sites_that_have_scans_each_keeps_its_own_rule():
    assert census([9, 3, 0], [9, 3, 0], [0, 0, 0]) is None
