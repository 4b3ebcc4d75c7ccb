"""Whole eyes and unlabelled scans in the queue, and the search."""

import numpy as np
import pytest

import octfl
from octfl.audit.identity import editing_index
from octfl.review.database import erase_scans


@pytest.fixture
def eyes(make_site):
    """Six single scans, of which scan 0 has a proposal; an eye whose fourth slice drove one; an unquestioned eye."""
    site = make_site(count=6)
    site.sick, site.well = site.add_case("sick", "NORMAL"), site.add_case("well", "NORMAL")
    drivers = dict.fromkeys(site.sick, site.sick[3])
    return site.open().propose({0: (1, 0.8)} | dict.fromkeys(site.sick, (0, 0.9)), drivers=drivers)


def test_a_case_is_one_item_that_opens_on_the_slice_that_drove_it_unless_blind(eyes, open_tab):
    tab, slices = open_tab(eyes), [eyes.ids[i] for i in eyes.sick]

    assert tab.queue() == [eyes.sick[0], 0]
    assert tab.ask("overview")["agreement"]["population"] == 2
    case = tab.case(eyes.sick[1])
    assert (case["scan"], case["pictures"], case["picture"]) == (slices[0], slices, slices[3])
    assert tab.case(eyes.sick[0], blind=True)["picture"] == slices[2]
    assert tab.picture(eyes.sick[4]).status_code == 200


def test_one_decision_covers_every_slice_and_so_does_its_undoing(eyes, open_tab):
    tab = open_tab(eyes)
    tab.decide(eyes.sick[0], "accept", "CNV")

    assert eyes.labels(eyes.sick + eyes.well) == ["CNV"] * 5 + ["NORMAL"] * 5
    assert [entry["detail"] for entry in eyes.decisions()] == [{"case": eyes.ids[eyes.sick[0]]}] * 5
    eyes.propose({}, drivers={0: 0})  # the method withdraws what was accepted
    assert tab.queue(status="accepted") == [eyes.sick[0]]
    tab.decide(eyes.sick[0], "undo")
    assert eyes.labels(eyes.sick) == ["NORMAL"] * 5


def test_a_slice_that_was_decided_apart_leaves_its_case(eyes, open_tab):
    tab, who = open_tab(eyes), {"by": "One", "reason": "a test"}
    octfl.decide(eyes.state, eyes.scans[eyes.sick[0]].file, "exclude", **who)

    assert (tab.queue(), tab.case(eyes.sick[1])["slices"]) == ([eyes.sick[1], 0], 4)
    assert octfl.decide(eyes.state, "sick/", "accept", label="CNV", **who) == "CNV"
    assert eyes.labels(eyes.sick) == [None, *["CNV"] * 4]
    assert tab.queue(status="accepted") == [eyes.sick[1]]


def test_a_method_that_takes_slices_has_an_item_for_each(eyes, open_tab):
    eyes.open("r2").propose({eyes.sick[1]: (0, 0.9), eyes.sick[2]: (0, 0.8)})

    assert open_tab(eyes).queue() == eyes.sick[1:3]


def test_a_search_finds_any_scan_or_case_so_that_its_label_can_be_corrected(eyes, open_tab):
    tab = open_tab(eyes)

    assert tab.queue(search=" P1") == [3, 4, 5]
    assert tab.queue(search="SCAN-4.") == [4]
    assert tab.queue(search="well\\12.png") == [eyes.well[0]]
    assert tab.queue(search="%") == []
    tab.decide(eyes.well[0], "relabel", "DME")
    assert eyes.labels(eyes.well) == ["DME"] * 5


def test_a_whole_patient_id_comes_first_and_a_long_search_is_paged(make_site, open_tab):
    site = make_site(count=120, name="p39").open()
    tab = open_tab(site)

    first = tab.ask("queue", search="p39")
    assert (first["count"], [row["patient"] for row in first["rows"][:4]]) == (120, ["p39"] * 3 + ["p0"])
    assert tab.queue(search="p39", after=first["next"]) == list(range(97, 117))


def test_unlabelled_scans_have_lists_of_their_own_and_stay_out_of_the_sample(make_site, open_tab):
    site = make_site(count=6)
    for scan in site.scans[1:]:
        scan.label = None
    ranks = np.array([np.nan, np.nan, np.nan, 2, 10, 1])
    worth = {3: (0, 0.9), 4: (0, 0.5), 5: (1, 0.4)}
    tab = open_tab(site.open().propose({0: (1, 0.6), 1: (1, 0.98), 2: (2, 0.99)}, worth, grading_rank=ranks))

    assert [tab.queue(kind=kind) for kind in ("grade", "unlabelled", "sample")] == [[5, 3, 4], [2, 1], [0]]
    assert tab.queue() == [0, 5, 3, 4, 2, 1]
    tab.decide(5, "relabel", "CNV")
    tab.decide(2, "accept", "NORMAL")
    assert (site.labels([2, 5]), tab.queue(kind="grade")) == (["NORMAL", "CNV"], [3, 4])


def test_a_withdrawn_patient_leaves_an_open_page_and_every_byte_of_its_index(eyes, open_tab):
    tab, gone = open_tab(eyes), [eyes.ids[i] for i in eyes.sick]
    assert tab.queue(search="sick") == [eyes.sick[0]]

    with editing_index(eyes.state) as rows:
        for scan in gone:
            del rows[scan]
    erase_scans(eyes.state, gone)

    assert not [file for file in (eyes.state / "cache").glob("review.*") if b"sick" in file.read_bytes()]
    assert (tab.queue(), tab.queue(search="sick"), tab.picture(eyes.sick[0]).status_code) == ([0], [], 404)
    assert sum(sort["count"] for sort in tab.ask("overview")["tally"]) == 1


def test_an_example_is_no_arbitrary_slice_and_a_confirmed_one_comes_first(eyes, open_tab):
    tab = open_tab(eyes)

    def examples(i, label):
        (group,) = (group for group in tab.case(i)["examples"] if group["label"] == label)
        return [eyes.ids.index(row["picture"]) for row in group["scans"]]

    assert sorted(examples(eyes.sick[0], "NORMAL")) == [2, 5]  # no slice of the eye that is labelled NORMAL as a whole
    tab.decide(eyes.sick[0], "accept", "CNV")
    assert examples(0, "CNV") == [eyes.sick[3], 3]
    for confirmed in (2, 5):
        tab.decide(confirmed, "keep")
        assert examples(eyes.sick[0], "NORMAL")[0] == confirmed
        tab.decide(confirmed, "undo")
