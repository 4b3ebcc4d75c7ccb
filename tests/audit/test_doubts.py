import numpy as np
import pytest

import octfl
from octfl.audit.doubts import DOUBT_RANK, case_ranks, queued
from octfl.audit.proposal import Doubts, Proposal
from octfl.data.records import Scan
from tests.audit.history import WHO
from tests.support import lines

NAN = np.nan


@pytest.fixture
def scans():
    """Forty labelled scans of a patient each, and one without a label."""
    labels = [*"AB" * 20, None]
    return [Scan(f"{i}.png", 1, f"{i:02x}" * 32, patient=f"p{i}", label=label) for i, label in enumerate(labels)]


def rank(store):
    """Doubt scan number i by i / 100, in favour of class C."""
    doubts = Doubts(likely=np.full(41, 2), doubt=np.arange(41) / 100)
    store.propose(Proposal(store.given, "why", doubts=doubts))


def queue(state, run="r1"):
    entries = octfl.audit_entries(state, run=run)
    return {entry["file"]: entry["scores"][DOUBT_RANK] for entry in entries if entry["action"] == "suspect"}


def test_a_whole_eye_has_one_rank_and_counts_once():
    cases = np.array([7, 7, 7, 1, 2, 3])
    ranks = case_ranks(np.array([0.9, 0.9, 0.9, 0.2, NAN, 0.95]), cases)
    np.testing.assert_array_equal(ranks, [2, 2, 2, 3, NAN, 1])

    # An eye of 30 slices and 39 single scans are 40 cases, of which 5% are two.
    ranks = np.array([1.0] * 30 + list(range(2, 41)))
    assert np.flatnonzero(queued(ranks, np.zeros(69, bool))).tolist() == list(range(31))


@pytest.mark.parametrize("policy", ["apply", "review", "never"])
def test_every_label_is_listed_and_the_first_twentieth_is_queued(policy, open_store, tmp_path, cli):
    store = open_store(policy=policy)
    rank(store)

    printed = cli("labels", "suspects", tmp_path).out.splitlines()

    assert printed[:3] == ["file,frame,label,likely_label,doubt", "39.png,1,B,C,0.39", "38.png,1,A,C,0.38"]
    assert len(printed) == 41
    assert queue(tmp_path) == {"39.png": 1, "38.png": 2}
    assert store.tally() == {"edits": 0, "proposals": 0, "suspects": 2}


def test_a_repeated_round_gives_the_same_list_and_logs_nothing_twice(open_store, tmp_path):
    first = open_store()
    rank(first)
    listed = octfl.list_suspects(tmp_path)

    rank(open_store(began=first.round_start))

    assert octfl.list_suspects(tmp_path) == listed
    assert [entry["action"] for entry in lines(tmp_path / "audit.jsonl")].count("suspect") == 2


def test_a_later_run_queues_the_next_labels_in_place_of_decided_ones(open_store, tmp_path):
    rank(open_store())
    octfl.decide(tmp_path, "39.png", "accept", label="C", **WHO)
    octfl.decide(tmp_path, "38.png", "exclude", **WHO)
    rank(open_store("r2"))

    assert queue(tmp_path, "r2") == {"37.png": 2, "36.png": 3}
    assert [row.label for row in octfl.list_suspects(tmp_path, run="r1")[:2]] == ["B", "A"]


def test_decided_labels_come_last_and_excluded_scans_leave_the_list(open_store, tmp_path):
    rank(open_store())
    octfl.decide(tmp_path, "39.png", "accept", label="C", **WHO)
    octfl.decide(tmp_path, "38.png", "keep", **WHO)
    octfl.decide(tmp_path, "37.png", "exclude", **WHO)

    rows = [(row.file, row.label, row.likely_label, row.doubt) for row in octfl.list_suspects(tmp_path)]

    assert (len(rows), rows[0]) == (39, ("36.png", "A", "C", 0.36))
    assert rows[-2:] == [("39.png", "C", "B", 0), ("38.png", "A", "C", 0)]


def test_a_withdrawal_erases_the_patient_from_every_list(open_store, tmp_path):
    rank(open_store())
    rank(open_store("r2"))
    scan = bytes.fromhex(next(octfl.audit_entries(tmp_path, scan="39.png"))["scan"])
    files = list(tmp_path.glob("runs/*/doubts.safetensors"))
    assert [scan in file.read_bytes() for file in files] == [True, True]

    octfl.withdraw_patient(tmp_path, patient="p39", by="A. Tester")

    assert [scan in file.read_bytes() for file in files] == [False, False]
    assert [row.file for row in octfl.list_suspects(tmp_path)] == [f"{i}.png" for i in range(38, -1, -1)]


def test_a_run_without_the_check_and_a_damaged_list_are_named(open_store, tmp_path):
    rank(open_store())
    open_store("r2")
    with pytest.raises(octfl.InputError, match="Run r2 has not ranked"):
        octfl.list_suspects(tmp_path)
    (tmp_path / "runs/r1/doubts.safetensors").write_bytes(b"torn")
    with pytest.raises(octfl.InputError, match="is damaged"):
        octfl.list_suspects(tmp_path, run="r1")
