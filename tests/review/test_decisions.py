"""Decisions made through the page, beside other reviewers and a running job."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import octfl


def test_each_decision_is_logged_and_counts_from_the_next_round(site, tab):
    for decision in ((0, "accept", "DME"), (1, "keep"), (2, "relabel", "DME"), (3, "exclude")):
        assert tab.decide(*decision).status_code == 200
    assert list(site.store.current[:4]) == [0, 1, 2, 0]

    site.propose({1: (2, 0.99), 2: (0, 0.9)})
    assert list(site.store.current[:4]) == [1, 1, 1, -1]
    # The method has withdrawn the proposal that was accepted, which still counts as agreement.
    assert [tab.case(i)["outcome"] for i in range(4)] == ["accepted", "kept", "relabelled", "excluded"]
    assert tab.ask("overview")["agreement"]["agreed"] == 1

    tab.decide(2, "undo")
    assert tab.queue() == [2]
    assert [row.label for row in octfl.export_labels(site.state)[:4]] == ["DME", "DME", "NORMAL", None]


def test_a_decision_outlives_its_run(site, tab):
    tab.decide(0, "accept", "DME")
    tab.decide(1, "keep")
    site.open("r2", "apply").propose({1: (2, 0.9), 2: (0, 0.9)})

    assert tab.queue() == [2]
    assert [(tab.case(i)["outcome"], tab.case(i)["label"]) for i in (0, 1)] == [("accepted", "DME"), ("kept", "DME")]


def test_a_reverted_edit_waits_as_a_proposal(site, tab):
    site.open("r2", "apply").propose({0: (1, 0.8)})
    assert (tab.case(0)["kind"], tab.case(0)["label"]) == ("edit", "DME")

    octfl.revert_edits(site.state, run="r2", by="An Auditor", reason="a test")
    assert (tab.case(0)["kind"], tab.case(0)["label"]) == ("propose", "CNV")


def test_a_decision_on_a_scan_that_a_job_or_a_command_changed_is_refused(site, tab):
    seen = [tab.case(i)["version"] for i in range(3)]
    site.propose({0: (2, 0.8), 1: (2, 0.99), 2: (0, 0.9)})
    octfl.decide(site.state, site.ids[1], "exclude", by="Another", reason="a test")

    assert [tab.decide(i, "keep", version=seen[i]).status_code for i in range(3)] == [409, 409, 200]
    assert [entry["action"] for entry in site.decisions()] == ["exclude", "keep"]


def test_of_simultaneous_decisions_through_two_servers_just_one_is_logged(site, open_tab):
    tabs = [open_tab(site), open_tab(site)]
    for i in range(4):
        version = tabs[0].case(i)["version"]
        with ThreadPoolExecutor(4) as pool:
            tries = [pool.submit(tab.decide, i, "keep", version=version) for tab in tabs * 2]
        assert sorted(done.result().status_code for done in tries) == [200, 409, 409, 409]
    assert len(site.decisions()) == 4


@pytest.mark.parametrize(
    ("decision", "changes", "cause"),
    [
        ("keep", {"by": " "}, "name and a reason"),
        ("keep", {"reason": ""}, "name and a reason"),
        ("relabel", {"label": "Drusen"}, "Choose from"),
        ("accept", {"label": "NORMAL"}, "now proposes DME"),
        ("undo", {}, "Nobody has decided"),
        ("approve", {}, "Bad request: decision"),
    ],
)
def test_a_bad_decision_is_explained_and_logs_nothing(site, tab, decision, changes, cause):
    assert cause in tab.decide(0, decision, **changes).json["error"]
    assert site.decisions() == []


def test_a_scan_that_the_site_no_longer_holds_cannot_be_decided(site, tab):
    del site.scans[0]
    ids = site.ids
    site.open("r2").ids = ids

    case = tab.case(0, run="r1")
    body = {"run": "r1", "version": case["version"], "decision": "keep", "by": "A. Tester", "reason": "a test"}
    assert not case["held"]
    assert "removed or replaced" in tab.post(f"scans/{ids[0]}/decision", **body).json["error"]


def test_only_a_first_choice_is_logged_as_blind(site, tab):
    tab.decide(0, "relabel", "DME", blind=True)
    tab.decide(0, "undo", blind=True)
    tab.decide(0, "relabel", "CNV", blind=True)

    assert [entry["detail"] for entry in site.decisions()] == [{"blind": True}, {}, {}]
