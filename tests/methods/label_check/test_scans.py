"""Which scans go into the check's sums, alone and under masks."""

import numpy as np

from octfl.federation.privacy.gate import Gate
from octfl.federation.protocol.vector import Layout
from octfl.federation.server.masking import Sum
from octfl.methods.label_check.messages import Holdings
from octfl.methods.label_check.pooling import census_of
from octfl.methods.label_check.scans import Scans


def site(patients, census=None, slices=1, least=5):
    labels = np.repeat(np.arange(len(patients)), patients).repeat(slices)
    return Scans(np.arange(len(labels)), labels, np.arange(len(labels)) // slices, len(patients), least, census)


def census(*sites):
    holdings = {str(k): scans.holdings() for k, scans in enumerate(sites)}
    return census_of(Sum(holdings, lambda: Layout(Holdings, Gate({"classes": 3}, {}), 0).add(holdings.values())))


def test_many_slices_of_few_patients_stay_out_and_directions_go_by_patient():
    scans = site([6, 4], slices=10)
    x = np.random.default_rng(0).normal(size=(100, 20)).astype(np.float32)

    assert scans.shared.tolist() == [True] * 60 + [False] * 40
    assert {c: (a.count, a.patients) for c, a in scans.patients(scans.reportable(scans.one_hot)).items()} == {
        0: (60, 6)
    }
    assert len(scans.share_moments(x)[1].top.vectors) == 3


def test_weight_that_one_patients_slices_give_to_a_class_is_not_reported():
    scans = site([6, 0], slices=10)
    targets = scans.one_hot[:, ::-1] * (scans.groups == 0)[:, None] + scans.one_hot * (scans.groups > 0)[:, None]
    np.testing.assert_allclose(scans.reportable(targets), scans.one_hot)


def test_small_holdings_join_a_masked_sum_only_if_they_are_enough_by_themselves():
    held = [[9, 2, 9], [9, 2, 9], [1, 2, 0]]

    found = census(*map(site, held))

    assert (found.patients, found.pooled) == ([18, 6, 18], [False, True, False])
    assert site(held[2], found).shared.tolist() == [False, True, True]
    assert census(site(held[0], least=7), *map(site, [*held[1:], [9, 0, 0]])).pooled == [False] * 3


def test_a_site_that_adds_nothing_hides_nothing():
    assert census(site([50, 0, 0]), site([2, 0, 0]), site([2, 0, 0])) is None
    assert census(site([50, 0, 0]), site([2, 0, 0]), site([3, 0, 0])).patients == [55, 0, 0]


def test_with_fewer_than_three_sites_that_have_scans_each_keeps_its_own_rule():
    assert census(site([9, 3, 0]), site([9, 3, 0]), site([0, 0, 0])) is None
