"""What a person's decision means once files, source labels or other people have moved on."""

import logging

import pytest

import octfl
from octfl.audit.entries import Draft
from octfl.audit.log import AuditLog
from octfl.common.progress import log
from tests.audit import second_verifier as second
from tests.audit.history import WHO, head_of, proposal, write_heads


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    monkeypatch.setattr(log, "propagate", False)
    caplog.set_level(logging.WARNING)
    return lambda: " ".join(caplog.messages)


def assert_both_verifiers_agree(state, store):
    head, entries = head_of(store, 1), second.check_chain((state / "audit.jsonl").read_bytes())
    assert second.labels_hash(entries, head) == head["labels"]
    assert octfl.verify_audit(state, heads=write_heads(state, [head]), labels=True).heads == 1


def test_undoing_an_overruling_lets_the_earlier_decision_stand_again(open_store, tmp_path):
    def decide(by, decision, label=None):
        return octfl.decide(tmp_path, "Smith-0.png", decision, label=label, by=by, reason="a test")

    open_store(policy="review").propose(proposal(1, 0, 1, 1))
    decide("One", "accept", "B")
    decide("Two", "relabel", "C")
    decide("two", "exclude")

    assert decide("Two", "undo") == "C"
    assert decide("Two", "undo") == "B"
    *_, accepted, _, _, _, restored = octfl.audit_entries(tmp_path)
    assert (restored["action"], restored["old"], restored["new"]) == ("restore", "C", "B")
    assert restored["detail"] == {"entry": accepted["seq"], "action": "accept", "by": "One"}
    for run, policy, label in (("r2", "review", 1), ("r3", "never", 0)):  # it is still an acceptance
        store = open_store(run, policy)
        assert store.current[0] == label
        assert_both_verifiers_agree(tmp_path, store)
    assert decide("One", "undo") == "A"


def test_a_restoring_by_release_0_2_passes_over_all_of_its_authors_decisions(open_store, tmp_path):
    open_store()
    for by, decision, label in (("One", "relabel", "B"), ("Two", "relabel", "C"), ("Two", "exclude", None)):
        octfl.decide(tmp_path, "Smith-0.png", decision, label=label, by=by, reason="a test")
    *_, first, _, _ = octfl.audit_entries(tmp_path)
    detail = {"entry": first["seq"], "action": "relabel", "by": "One"}
    restoring = Draft("restore", "Two", "person", scan=first["scan"], image=first["image"], new="B", detail=detail)
    AuditLog(tmp_path, "site", lambda entry: None).append(lambda: [restoring])

    assert octfl.decide(tmp_path, "Smith-0.png", "undo", by="One", reason="a test") == "A"


def test_keep_names_the_label_that_the_reviewer_saw(open_store, scans, tmp_path, warnings):
    open_store()
    octfl.decide(tmp_path, "Smith-0.png", "keep", **WHO)
    scans[0].label = scans[1].label = "C"

    store = open_store("r2")

    row = octfl.export_labels(tmp_path)[0]
    assert (row.original_label, row.label, row.source, store.current[0]) == ("C", "A", "reviewer", 0)
    assert "1 of the changed source labels are outranked" in warnings()
    assert_both_verifiers_agree(tmp_path, store)


def test_in_a_run_that_an_earlier_release_opened_keep_still_means_its_source_label(open_store, scans, tmp_path):
    open_store()
    octfl.decide(tmp_path, "Smith-0.png", "keep", **WHO)
    scans[0].label = "C"
    open_store("r2")
    opening = Draft("open", "m", "method", "old", detail={"policy": "apply", "classes": ["A", "B", "C"]})
    AuditLog(tmp_path, "site", lambda entry: None).append(lambda: [opening])

    assert [octfl.export_labels(tmp_path, run=run)[0].label for run in ("old", "r2")] == ["C", "A"]


def test_decisions_follow_the_pixels_when_files_take_each_others_names(open_store, scans, tmp_path, warnings):
    for i, scan in enumerate(scans):
        scan.pixel_hash = str(i) * 64
    open_store()
    for file, decision, label in (("Smith-0.png", "keep", None), ("Smith-1.png", "relabel", "C")):
        octfl.decide(tmp_path, file, decision, label=label, **WHO)
    octfl.decide(tmp_path, "Smith-3.png", "exclude", **WHO)
    del scans[0]
    for i, scan in enumerate(scans):
        scan.file = f"Smith-{i}.png"

    assert open_store("r2").current.tolist() == [2, 1, -1]
    assert "1 of people's decisions lost their scan" in warnings()
    assert octfl.decide(tmp_path, "Smith-0.png", "undo", **WHO) == "A"

    scans[0].pixel_hash, scans[2].pixel_hash = scans[2].pixel_hash, scans[0].pixel_hash
    assert open_store("r3").current.tolist() == [-1, 1, 1]
