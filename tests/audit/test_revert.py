import numpy as np
import pytest

import octfl
from tests.audit.history import FLAGS, WHO, proposal
from tests.support import lines


@pytest.fixture
def store(open_store):
    """Entries 7, 8 and 9 change AABB to BCAB."""
    store = open_store()
    store.propose(proposal(1, 2, 0, 1))
    return store


def labels(state, **options):
    return "".join(row.label for row in octfl.export_labels(state, **options))


@pytest.mark.parametrize("which", [("--entry", 8), ("--scan", "Smith-1.png")])
def test_one_edit_is_reverted_by_one_new_entry(which, store, tmp_path, cli):
    before = (tmp_path / "audit.jsonl").read_bytes()
    assert cli("audit", "revert", tmp_path, *which, *FLAGS).out == "Reverted 1 edit of run r1.\n"
    assert (tmp_path / "audit.jsonl").read_bytes().startswith(before)
    (entry,) = lines(tmp_path / "audit.jsonl")[9:]
    expected = {"action": "revert", "actor": "A. Tester", "reason": "a test", "old": "C", "new": "A"}
    assert entry.items() >= (expected | {"detail": {"edit": 8}}).items()
    assert labels(tmp_path) == "BAAB"
    assert cli("audit", "revert", tmp_path, *which, *FLAGS).status == 2


def test_a_whole_run_is_reverted_but_for_peoples_decisions_and_other_runs_stand(store, open_store, tmp_path, cli):
    octfl.decide(tmp_path, "Smith-0.png", "accept", label="B", **WHO)
    open_store("r2").propose(proposal(1, 2, 1, 1))
    result = octfl.revert_edits(tmp_path, run="r1", **WHO)
    assert (result.edits, result.decided) == (3, 1)
    assert (labels(tmp_path, run="r1"), labels(tmp_path, run="r2")) == ("BABB", "BCBB")
    assert labels(tmp_path, run="r1", round=1) == "BCAB"
    assert octfl.decide(tmp_path, "Smith-0.png", "undo", run="r1", **WHO) == "A"
    assert "nothing was logged" in cli("audit", "revert", tmp_path, "--run", "r1", *FLAGS).out


def test_a_running_job_drops_a_reverted_edit_and_its_soft_target_from_the_next_round(store, tmp_path):
    octfl.revert_edits(tmp_path, entry=7, **WHO)
    assert store.current.tolist() == [1, 2, 0, 1]
    store.begin_round(2, None)
    store.propose(proposal(2, 2, 0, 1, targets=np.eye(3)[[2, 2, 0, 1]] / 4 + 0.25))
    assert store.current.tolist() == [0, 2, 0, 1]
    assert store.targets()[:2].tolist() == [[1, 0, 0], [0.25, 0.25, 0.5]]
    assert octfl.decide(tmp_path, "Smith-0.png", "accept", label="C", **WHO) == "C"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entry": 7}, "no longer stands"),
        ({"entry": 1}, "Only an 'edit'"),
        ({"entry": 12}, "person's decision"),
        ({"entry": 99}, "no entry 99"),
        ({"scan": "Smith-3.png"}, "no standing edit"),
        ({"run": "r9"}, "no run 'r9'"),
        ({"run": ""}, "no run ''"),
        ({}, "Say what to revert"),
        ({"run": "r1", "entry": 8}, "Say what to revert"),
        ({"run": "r1", "by": " "}, "name and a reason"),
        ({"run": "r1", "reason": ""}, "name and a reason"),
    ],
)
def test_a_reversion_that_is_out_of_date_vague_or_unsigned_changes_nothing(options, message, store, tmp_path):
    store.begin_round(2, None)
    store.propose(proposal(2, 2, 0, 1))
    octfl.decide(tmp_path, "Smith-3.png", "keep", **WHO)
    before = (tmp_path / "audit.jsonl").read_bytes()
    with pytest.raises(octfl.InputError, match=message):
        octfl.revert_edits(tmp_path, **WHO | options)
    assert (tmp_path / "audit.jsonl").read_bytes() == before
