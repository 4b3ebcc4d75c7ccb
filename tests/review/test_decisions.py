"""Decisions made through the page, beside other reviewers and a running job."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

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


def test_a_sites_own_word_counts_as_the_class_that_it_is_mapped_to(make_site, open_tab):
    site = make_site(count=3, name="NO")
    site.scans[2].label = "NO"
    tab = open_tab(site.open(class_map={"NO": "NORMAL"}).propose({2: (0, 0.9)}))

    assert tab.queue(search="DME-2.png", blind=True) == [2]
    assert tab.case(2)["recorded"] == "NORMAL"
    assert tab.decide(2, "relabel", "NORMAL").json["decided"]["outcome"] == "kept"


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


def test_one_can_undo_only_ones_own_and_what_that_overruled_stands_again(site, tab):
    tab.decide(0, "accept", "DME", by="One")
    assert "decided by One, and you can undo only your own" in tab.decide(0, "undo", by="Two").json["error"]
    assert [tab.case(0, by=name)["mine"] for name in ("one", "Two")] == [True, False]

    tab.decide(0, "keep", by="Two")
    assert tab.decide(0, "undo", by="One").status_code == 422
    assert tab.decide(0, "undo", by="Two").json["decided"]["outcome"] == "accepted"
    assert (tab.case(0)["decision"]["actor"], octfl.export_labels(site.state)[0].label) == ("One", "DME")
    assert tab.decide(0, "undo", by="One").json["decided"]["outcome"] is None


@pytest.mark.parametrize(
    "look",
    [
        lambda tab, who: tab.queue(**who),
        lambda tab, who: tab.case(0, **who),
        lambda tab, who: tab.case(1, **who),  # the same patient's
        lambda tab, who: tab.ask("news", scans=tab.site.ids[:1], **who),
        lambda tab, who: tab.queue(search="scan-0", **who),
    ],
)
@pytest.mark.parametrize("who", [{"by": "one", "tab": "earlier"}, {"tab": "this"}])
def test_a_choice_is_blind_only_if_that_person_was_never_shown_the_labels(site, tab, open_tab, look, who):
    look(tab, who)
    (site.state / "cache/review.sqlite").unlink()
    later = open_tab(site)

    later.decide(0, "relabel", "DME", blind=True, by="One", tab="this")
    later.decide(0, "relabel", "CNV", blind=True, by="Two", tab="other")

    assert [entry["detail"] for entry in site.decisions()] == [{}, {"blind": True}]


def test_the_agreement_keeps_blind_decisions_apart_and_names_the_skipped_scan(site, tab):
    first, second, third = tab.queue(kind="sample", blind=True, by="One")
    proposed = {0: "DME", 1: "NORMAL", 2: "CNV"}
    tab.decide(first, "relabel", site.scans[first].label, blind=True, by="One")
    tab.decide(third, "accept", proposed[third], by="Two", sample=True)

    found = tab.ask("overview")["agreement"]
    assert found["reviewed"] == 1
    assert found["gap"] == {"scan": site.ids[second], "status": "open", "uncounted": 1, "skipped": 1}

    tab.decide(second, "relabel", proposed[second], blind=True, by="One")
    found = tab.ask("overview")["agreement"]
    assert (found["agreed"], found["graded"], found["gap"]) == (2, 3, None)
    assert (found["blind"]["agreed"], found["blind"]["graded"]) == (1, 2)


def test_a_receipt_says_whether_a_decision_was_saved_and_a_late_one_never_is(site, tab):
    tab.decide(0, "keep", request="arrived")

    assert tab.ask(f"scans/{site.ids[0]}/receipt", request="arrived")["saved"]
    assert not tab.ask(f"scans/{site.ids[1]}/receipt", request="late")["saved"]
    assert tab.decide(1, "keep", request="late").status_code == 422
    assert len(site.decisions()) == 1


def test_a_decision_that_is_in_the_log_is_never_reported_as_failed(site, tab):
    version = tab.case(0)["version"]
    with closing(sqlite3.connect(site.state / "shown.sqlite")) as other:
        other.execute("DROP TABLE shown")
        other.execute("CREATE VIEW shown AS SELECT '' AS person, '' AS scan")  # it can be read, but not written

    response = tab.post(f"scans/{site.ids[0]}/decision", decision="keep", version=version, by="One", reason="a test")

    assert (response.status_code, response.json["decided"]["outcome"], len(site.decisions())) == (200, "kept", 1)
