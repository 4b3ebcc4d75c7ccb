"""`labels export`, of the present and of the past."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.audit.proposal import NO_LABEL
from octfl.audit.store import LabelStore
from octfl.data.inventory.folder import take_inventory
from tests.audit import second_verifier as second
from tests.audit.history import WHO, head_of, proposal, write_heads
from tests.support import lines, picture, run_over_network, save_pictures


@pytest.fixture
def heads(open_store, tmp_path):
    """AABB becomes BABB in round 1, during which a person relabels the last scan, and CABC in round 2."""
    store = open_store()
    octfl.decide(tmp_path, "Smith-3.png", "relabel", label="C", **WHO)
    store.propose(proposal(1, 0, 1, 1))
    first = head_of(store, 1)
    store.begin_round(2, None)
    store.propose(proposal(2, 0, 1, 2, targets=np.eye(3)[[2, 0, 1, 2]]))
    return [first, head_of(store, 2)]


def labels(state, **options):
    return "".join(row.label for row in octfl.export_labels(state, **options))


def test_any_round_or_entry_can_be_rebuilt(heads, open_store, tmp_path):
    octfl.decide(tmp_path, "Smith-1.png", "relabel", label="B", **WHO)
    open_store("r2")
    assert [labels(tmp_path, run="r1", round=n) for n in (1, 2, None)] == ["BABB", "CABC", "CBBC"]
    file = write_heads(tmp_path, heads)
    assert [labels(tmp_path, heads=file, round=n) for n in (1, 2, None)] == ["BABB", "CABC", "CABC"]
    assert [labels(tmp_path, entry=n) for n in (2, 6, 7, 8, 10, 13)] == ["AA", "AABB", "AABC", "BABC", "CABC", "ABBC"]


def test_a_round_that_was_resumed_under_another_policy_is_rebuilt_under_its_own(open_store, scans, tmp_path):
    open_store().propose(proposal(1, 0, 1, 1))
    resumed = LabelStore(tmp_path, "site", run="r1", method="m", policy="review", classes="ABC")
    resumed.open(scans, np.zeros(4, bool), {})
    resumed.begin_round(2, None)
    assert [labels(tmp_path, round=n) for n in (1, 2)] == ["BABB", "AABB"]


def test_labels_or_targets_that_do_not_match_their_hash_fail_the_check(heads, tmp_path, cli):
    file = write_heads(tmp_path, [heads[0] | {"labels": heads[1]["labels"]}, heads[1]])
    result = cli("labels", "export", tmp_path, "--heads", file, "--round", 1)
    assert (result.status, result.out, "do not match the hash" in result.err) == (1, "", True)
    assert cli("audit", "verify", tmp_path, "--heads", file, "--labels").status == 1
    write_heads(tmp_path, heads)
    assert cli("audit", "verify", tmp_path, "--heads", file, "--labels").status == 0
    shutil.rmtree(tmp_path / "targets")
    assert "is missing" in cli("audit", "verify", tmp_path, "--heads", file, "--labels").err
    (tmp_path / "audit.jsonl").write_bytes(b"")
    result = cli("labels", "export", tmp_path, "--heads", file)
    assert (result.status, "cut short" in result.err) == (1, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"round": 3}, "from 1 to 2"),
        ({"entry": 0}, "no entry 0"),
        ({"entry": 99}, "no entry 99"),
        ({"entry": 2, "run": "r1"}, "had not begun"),
        ({"entry": 7, "round": 1}, "neither"),
        ({"heads": {}, "round": 3}, "last round is 2"),
        ({"heads": {}, "run": "r2"}, "is of run r1"),
        ({"heads": {"site": "other"}}, "no head of site site"),
        ({"heads": {"length": "8"}}, "not an audit head"),
        ({"heads": {"round_start": 2}}, "do not name the rounds"),
        ({"heads": {"format": 2}}, "format version 2"),
    ],
)
def test_a_moment_that_the_log_lacks_is_refused(options, message, heads, tmp_path):
    if "heads" in options:
        options = options | {"heads": write_heads(tmp_path, [head | options["heads"] for head in heads])}
    with pytest.raises(octfl.InputError, match=message):
        octfl.export_labels(tmp_path, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_auditor_needs_only_the_log_and_heads_however_those_were_saved(encoding, heads, tmp_path):
    (tmp_path / "copy").mkdir()
    shutil.copy(tmp_path / "audit.jsonl", tmp_path / "copy")
    file = write_heads(tmp_path, heads)
    file.write_text(file.read_text() + "\n", encoding=encoding, newline="\r\n")
    assert octfl.verify_audit(tmp_path / "copy", heads=file).heads == 2


def test_edits_are_counted_by_class(heads, tmp_path, cli):
    assert cli("labels", "export", tmp_path, "--counts").out.splitlines() == [
        "original_label,label,source,scans",
        "A,A,original,1",
        "A,C,method,1",
        "B,B,original,1",
        "B,C,reviewer,1",
    ]


def test_the_export_serves_as_the_label_table_of_a_later_study(cache, tmp_path, cli):
    data, state = tmp_path / "data", tmp_path / "state"
    save_pictures(data, "=1+1.png", 'é, "b".png')
    Image.fromarray(picture(1)).save(data / "volume.tif", save_all=True, append_images=[Image.fromarray(picture(2))])
    (data / "labels.csv").write_text('file,label,patient\n=1+1.png,A,007\n"é, ""b"".png",A,7\nvolume.tif,+B,-1\n')
    store = LabelStore(state, "site", run="r1", method="m", policy="apply", classes=["A", "+B"])
    store.open(take_inventory(data, cache).scans, np.zeros(4, bool), {})
    store.begin_round(1, None)
    store.propose(proposal(1, 1, 0, NO_LABEL))

    (data / "labels.csv").write_text(cli("labels", "export", state, "--patients").out)

    later = take_inventory(data, cache)
    assert [(scan.file, scan.frame, scan.label, scan.patient) for scan in later.scans] == [
        ("=1+1.png", 1, "+B", "007"),
        ("volume.tif", 1, "+B", "-1"),
        ("volume.tif", 2, "A", "-1"),
        ('é, "b".png', 1, None, "7"),
    ]


@pytest.mark.usefixtures("tiny_network")
@pytest.mark.slow
def test_the_labels_behind_a_trained_model_are_rebuilt_after_its_edits_were_reverted(federation, tmp_path, cli):
    run = tmp_path / "run"
    summary = run_over_network(federation, run, "concord", rounds=1)
    (noisy,) = (name for name, site in summary["sites"].items() if site["flagged"])
    state = run / "sites" / noisy
    trained_on = cli("labels", "export", state).out
    assert octfl.revert_edits(state, run=summary["run"], **WHO).edits == summary["sites"][noisy]["edits"] > 0
    assert {row["source"] for row in csv.DictReader(io.StringIO(cli("labels", "export", state).out))} == {"original"}

    assert cli("labels", "export", state, "--heads", run / "model/model.json").out == trained_on
    assert cli("audit", "verify", state, "--heads", run / "audit-heads.jsonl", "--labels").status == 0
    own = [head for head in lines(run / "audit-heads.jsonl") if head["site"] == noisy]
    (on_record,) = (
        head for head in json.loads((run / "model/model.json").read_text())["audit"] if head["site"] == noisy
    )
    entries = second.check_chain((state / "audit.jsonl").read_bytes(), own)
    assert second.labels_hash(entries, on_record) == on_record["labels"]
