from dataclasses import replace

import numpy as np
import pytest

import octfl
from octfl.audit.log import BrokenLog
from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.audit.store import DataChanged, LabelStore
from octfl.data.records import Scan
from tests.audit.history import WHO, proposal
from tests.support import lines


def actions(state):
    return [
        (e["action"], e["old"], e["new"]) for e in lines(state / "audit.jsonl") if e["scan"] and e["action"] != "import"
    ]


def exported(state, **options):
    return [(row.label, row.source) for row in octfl.export_labels(state, **options)]


def test_an_edit_is_logged_whole_and_names_no_patient(open_store, tmp_path):
    store = open_store()
    store.propose(proposal(1, 0, 1, 1))

    entry = lines(tmp_path / "audit.jsonl")[-1]
    expected = {
        "action": "edit",
        "actor": "m",
        "round": 1,
        "old": "A",
        "new": "B",
        "image": "0" * 64,
        "model": "f" * 64,
    }
    assert entry.items() >= (expected | {"scores": {"confidence": 0.9}, "site": "site", "run": "r1"}).items()
    assert entry["time"].endswith("+00:00")
    assert store.current.tolist() == [1, 0, 1, 1]
    assert "Smith" not in (tmp_path / "audit.jsonl").read_text()


def test_changing_withholding_and_withdrawing_are_each_logged(open_store, tmp_path):
    store = open_store()
    for number, label in enumerate([1, 1, 2, NO_LABEL, 0], 1):
        store.begin_round(number, None)
        store.propose(proposal(label, 0, 1, 1))
    assert actions(tmp_path) == [("edit", "A", "B"), ("edit", "B", "C"), ("edit", "C", None), ("withdraw", None, "A")]


@pytest.mark.parametrize("policy", ["review", "never"])
def test_without_apply_an_edit_is_only_a_proposal_and_training_is_one_hot(policy, open_store, tmp_path):
    store = open_store(policy=policy)
    store.propose(proposal(1, 0, 1, 1, targets=np.eye(3)[[1, 0, 1, 1]] * 0.7 + 0.1))
    assert actions(tmp_path) == [("propose", "A", "B")]
    assert store.targets().tolist() == np.eye(3)[[0, 0, 1, 1]].tolist()
    waiting = int(policy == "review")  # nobody can accept a proposal under never
    assert store.tally() == {"edits": 0, "proposals": waiting, "suspects": 1 - waiting}


def test_an_accepted_proposal_counts_under_review_and_not_under_never(open_store, tmp_path):
    open_store(policy="review").propose(proposal(1, 2, 1, 1))
    octfl.decide(tmp_path, "Smith-0.png", "accept", label="B", **WHO)
    octfl.decide(tmp_path, "Smith-3.png", "relabel", label="C", **WHO)
    assert open_store("r2", "review").current.tolist() == [1, 0, 1, 2]
    assert open_store("r3", "never").current.tolist() == [0, 0, 1, 2]


def test_a_persons_decision_outranks_methods_and_outlives_runs_while_edits_do_not(open_store, tmp_path):
    open_store().propose(proposal(1, 2, 1, 1))
    octfl.decide(tmp_path, "Smith-0.png", "keep", **WHO)
    octfl.decide(tmp_path, "Smith-2.png", "exclude", **WHO)

    later = open_store("r2")
    assert later.current.tolist() == [0, 0, NO_LABEL, 1]
    later.propose(proposal(1, 0, 2, 1))

    assert exported(tmp_path) == [("A", "reviewer"), ("A", "original"), (None, "reviewer"), ("B", "original")]
    assert exported(tmp_path, run="r1")[1] == ("C", "method")
    assert octfl.decide(tmp_path, "Smith-2.png", "undo", **WHO) == "B"


@pytest.mark.parametrize("who", [{"by": " ", "reason": "x"}, {"by": "x", "reason": ""}])
def test_a_decision_without_a_name_or_a_reason_changes_nothing(who, open_store, tmp_path):
    open_store()
    with pytest.raises(octfl.InputError, match="name and a reason"):
        octfl.decide(tmp_path, "Smith-0.png", "exclude", **who)
    assert actions(tmp_path) == []


def test_a_decision_survives_added_scans_and_lapses_when_the_pixels_change(open_store, scans, tmp_path):
    open_store()
    for file in ("Smith-0.png", "Smith-1.png"):
        octfl.decide(tmp_path, file, "relabel", label="C", **WHO)
    scans[1].pixel_hash = "e" * 64
    scans.insert(0, type(scans[0])("new.png", 1, "d" * 64, label="B"))
    assert open_store("r2").current.tolist() == [1, 2, 0, 1, 1]


def test_a_proposal_that_changed_since_the_person_looked_is_not_accepted(open_store, tmp_path):
    open_store(policy="review").propose(proposal(2, 0, 1, 1))
    with pytest.raises(octfl.InputError, match="now proposes C"):
        octfl.decide(tmp_path, "Smith-0.png", "accept", label="B", **WHO)


def test_a_class_may_be_typed_in_any_case_and_an_unknown_one_is_named(open_store, tmp_path):
    open_store(policy="review").propose(proposal(1, 0, 1, 1))
    assert octfl.decide(tmp_path, "Smith-0.png", "accept", label="b", **WHO) == "B"
    assert octfl.decide(tmp_path, "Smith-1.png", "relabel", label="c", **WHO) == "C"
    assert actions(tmp_path)[-1] == ("relabel", "A", "C")
    with pytest.raises(octfl.InputError, match="no class 'AMD'"):
        octfl.decide(tmp_path, "Smith-1.png", "relabel", label="AMD", **WHO)


def test_decisions_follow_a_change_of_spelling(open_store, scans, tmp_path):
    open_store()
    octfl.decide(tmp_path, "Smith-0.png", "keep", **WHO)
    octfl.decide(tmp_path, "Smith-1.png", "relabel", label="B", **WHO)
    octfl.decide(tmp_path, "Smith-2.png", "relabel", label="C", **WHO)
    for scan in scans:
        scan.label = scan.label.lower()
    assert open_store("r2", classes="ab").current.tolist() == [0, 1, NO_LABEL, 1]
    assert [label for label, _ in exported(tmp_path)] == ["a", "b", None, "b"]


def test_a_source_label_edited_by_hand_is_logged_and_stops_a_resume(open_store, scans, tmp_path):
    open_store()
    scans[0].label = "B"
    with pytest.raises(DataChanged):
        open_store()
    open_store("r2")
    assert [(e["old"], e["new"]) for e in octfl.audit_entries(tmp_path, scan="Smith-0.png")] == [
        (None, "A"),
        ("A", "B"),
    ]


def test_a_repeated_round_sees_the_labels_it_first_saw_and_logs_nothing_twice(open_store, tmp_path):
    first = open_store()
    first.propose(proposal(1, 0, 1, 1))
    octfl.decide(tmp_path, "Smith-3.png", "exclude", **WHO)

    again = open_store(began=first.round_start)
    assert again.current.tolist() == [0, 0, 1, 1]
    again.propose(proposal(1, 0, 1, 1))

    assert again.hash == first.hash
    assert [action for action, *_ in actions(tmp_path)] == ["edit", "exclude"]


def test_two_runs_at_one_site_keep_their_own_labels(open_store, tmp_path):
    one, two = open_store("r1"), open_store("r2")
    one.propose(proposal(1, 0, 1, 1))
    two.propose(proposal(0, 2, 1, 1))
    one.begin_round(2, None)
    assert (one.current.tolist(), two.current.tolist()) == ([1, 0, 1, 1], [0, 2, 1, 1])
    assert octfl.verify_audit(tmp_path).entries == 4 + 2 + 3 + 2  # imports, openings, rounds, edits


def test_soft_targets_are_used_only_from_the_file_whose_hash_is_logged(open_store, tmp_path):
    store, targets = open_store(), np.eye(3)[[1, 0, 1, 1]] * 0.7 + 0.1
    store.propose(proposal(1, 0, 1, 1, targets=targets))
    np.testing.assert_allclose(store.targets(), targets, rtol=1e-6)
    (file,) = (tmp_path / "targets").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(BrokenLog, match="does not match"):
        store.targets()


def test_each_scan_can_have_its_own_reason_and_a_score_that_is_no_number_is_left_out(open_store, tmp_path):
    scores = {"loss": np.array([np.nan, -np.inf, 0.5, 0]), "margin": np.array([0.25, np.inf, 1, 0])}
    store = open_store()
    with pytest.raises(ValueError, match="one for each scan"):
        store.propose(Proposal(np.array([2, 2, 2, 1]), ["too", "few"], scores))
    store.propose(Proposal(np.array([2, 2, 2, 1]), np.array(["one", "two", "three", ""]), scores))
    assert [(e["reason"], e["scores"]) for e in lines(tmp_path / "audit.jsonl")[-3:]] == [
        ("one", {"margin": 0.25}),
        ("two", {}),
        ("three", {"loss": 0.5, "margin": 1}),
    ]


def test_methods_are_told_which_scans_people_decided_on_and_excluded(open_store, scans, tmp_path):
    open_store(policy="review").propose(proposal(0, 0, 1, 2))
    octfl.decide(tmp_path, "Smith-1.png", "exclude", **WHO)
    octfl.decide(tmp_path, "Smith-3.png", "accept", label="C", **WHO)
    store = LabelStore(tmp_path, "site", run="r2", method="m", policy="apply", classes="ABC")
    store.open(scans, np.array([True, False, False, False]), {})
    store.begin_round(1, None)
    assert (store.decided.tolist(), store.excluded.tolist()) == ([True, False, True], [True, False, False])
    store.propose(Proposal(np.array([0, 1, 2]), "why", targets=np.eye(3)))
    assert store.targets().tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 1]]
    assert open_store("r3", "never").decided.tolist() == [False, True, False, False]


@pytest.mark.parametrize("policy", ["apply", "review", "never"])
def test_each_thing_that_a_method_can_do_follows_the_policy(policy, open_store, scans, tmp_path):
    scans.append(Scan("unlabelled.png", 1, "a" * 64))
    store = open_store(policy=policy)
    soft = np.array([[0.25, 0.75, 0], [0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0.75, 0.25], [0, 0, 1]])
    store.propose(
        Proposal(np.array([1, NO_LABEL, 1, 1, 2]), "why", suspects=np.array([-1, -1, 2, -1, -1]), targets=soft)
    )

    act = "edit" if policy == "apply" else "propose"
    assert actions(tmp_path) == [(act, "A", "B"), (act, "A", None), ("suspect", "B", "C"), (act, None, "C")]
    soft[1] = 0
    one_hot = [[1, 0, 0], [1, 0, 0], [0, 1, 0], [0, 1, 0], [0, 0, 0]]
    assert store.targets().tolist() == (soft.tolist() if policy == "apply" else one_hot)
    assert (tmp_path / "targets").exists() == (policy == "apply")


@pytest.mark.parametrize(
    "wrong",
    [
        {"labels": np.array([0, 0, 1])},
        {"labels": np.array([0, 0, 1, -2])},
        {"labels": np.array([0.0, 0, 1, 2])},
        {"suspects": np.array([0, 0, 1, 3])},
        {"scores": {"loss": np.zeros(3)}},
        {"targets": np.full((4, 3), np.nan)},
        {"targets": np.eye(3)[[0, 0, 1, 1]]},
    ],
)
def test_a_malformed_proposal_is_refused_even_where_it_would_not_be_applied(wrong, open_store, tmp_path):
    with pytest.raises(ValueError, match=r"proposal's|target"):
        open_store(policy="review").propose(replace(proposal(1, 0, 1, 1), **wrong))
    assert actions(tmp_path) == []


def test_a_run_that_holds_patients_back_does_not_resume_once_the_scans_fall_into_other_patients(tmp_path, scans):
    def opened(run, patients):
        for scan, patient in zip(scans, patients, strict=True):
            scan.patient = patient
        LabelStore(tmp_path, "site", run=run, method="m", policy="apply", classes="AB").open(
            scans, np.arange(4) < 2, {}
        )

    opened("r1", "aabb")
    opened("r1", "xxyy")
    for _ in range(2):
        with pytest.raises(DataChanged, match=r"patients have changed.*upgraded"):
            opened("r1", "xyxy")
    opened("r2", "xyxy")
