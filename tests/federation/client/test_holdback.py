import csv
import io
import shutil

import numpy as np
import pytest

import octfl
from octfl.audit.held_back import LOCK_FILE, held_back_scans, trained_on
from octfl.audit.identity import register
from octfl.audit.store import DataChanged, LabelStore
from octfl.data.records import Scan
from octfl.federation.client.holdback import HeldBack
from octfl.federation.config import SiteConfig
from octfl.methods import find_settings
from octfl.storage.files import save_csv
from tests.support import lay_out, run_over_network


def scans_of(patients, slices=2, folder="", subset=None):
    return [
        Scan(f"{folder}{patient}-{i}.png", 1, f"{patient:08x}{i:08x}" * 4, patient=f"P{patient}", subset=subset)
        for patient in patients
        for i in range(slices)
    ]


@pytest.fixture
def open_run(tmp_path, unsynced):
    """Opens a run at one site, and returns the patients whom it holds back. `open_run.warnings` are its warnings."""
    config = SiteConfig(data=tmp_path / "data", state=tmp_path / "state")

    def run(name, scans, **settings):
        chosen = find_settings("concord-fast").model_validate(settings)
        test_set = HeldBack("site", config, name, scans, register(config.state, "site", scans), chosen)
        test_set.lock()
        store = LabelStore(config.state, "site", run=name, method="m", policy="apply", classes="AB")
        store.open(scans, test_set.mask, {"settings": chosen.model_dump()})
        run.warnings = test_set.warnings
        return {int(scan.patient[1:]) for scan, held in zip(scans, test_set.mask, strict=True) if held}

    return run


def test_a_patient_keeps_a_side_as_scans_come_move_and_go(open_run):
    first = open_run("r1", scans_of(range(40)), holdback=0.25)
    assert len(first) == 10

    second = open_run("r2", scans_of(reversed(range(60)), slices=3, folder="new/"), holdback=0.25, seed=7)
    assert len(second) == 15
    assert second & set(range(40)) == first

    open_run("r3", scans_of(range(30, 60)), holdback=0.25)
    assert open_run("r4", scans_of(range(60)), holdback=0.25) == second


def test_the_lock_outlasts_the_setting_and_says_how_to_choose_afresh(open_run, tmp_path):
    assert open_run("r0", scans_of(range(40))) == set()
    first = open_run("r1", scans_of(range(40)), holdback=0.25)
    assert len(first) == 10
    assert open_run("r2", scans_of(range(40))) == first
    assert open_run("r3", scans_of(range(40)), holdback=0.5) == first
    assert LOCK_FILE in open_run.warnings[0]

    (tmp_path / "state" / LOCK_FILE).unlink()
    assert len(open_run("r4", scans_of(range(40)), holdback=0.5)) == 20


def test_a_draw_that_leaves_too_few_to_train_on_is_not_locked(open_run):
    assert len(open_run("r1", scans_of(range(8), slices=1), holdback=0.5)) == 4
    assert open_run("r2", scans_of(range(8), slices=1)) == set()


def test_a_sites_own_split_outranks_holdback_and_takes_whole_patients(open_run):
    scans = [
        *scans_of(range(10), subset="train"),
        *scans_of([10], subset="val"),
        *scans_of([11, 12], subset="test"),
        Scan("test/again.png", 1, "f" * 64, patient="P3", subset="test"),
    ]
    assert open_run("r1", scans, holdback=0.5) == {3, 11, 12}
    assert "2 scans of the subset 'train'" in open_run.warnings[0]

    scans[0].subset = "test"
    with pytest.raises(DataChanged, match="own test set has changed"):
        open_run("r1", scans, holdback=0.5)


def test_a_site_knows_whom_each_run_trained_on(open_run, tmp_path):
    state = tmp_path / "state"
    open_run("all", scans_of(range(10)))
    held = open_run("locked", scans_of(range(20)), holdback=0.5)
    later = [Scan(f"{patient}.png", 1, f"{patient:064x}"[::-1], patient=f"P{patient}") for patient in range(1, 25)]

    def patients(run):
        return set(np.flatnonzero(trained_on(state, later, run)) + 1)

    assert patients("all") == set(range(1, 10))
    assert patients("locked") == set(range(1, 20)) - held
    assert trained_on(state, later, "elsewhere") is None
    assert held_back_scans(state, "all") == set()
    assert len(held_back_scans(state)) == 20


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "concord-fast"])
def test_folders_and_columns_are_held_back_scored_and_exported(phantoms, tmp_path, tiny_network, cli, method):
    counts = {"CNV": 16, "NORMAL": 16}
    federation = lay_out(phantoms, tmp_path / "fed", {"folders": counts, "column": counts, "whole": counts})
    test = {"whole": set()}
    for kind in counts:
        for number, path in enumerate(sorted((federation / "folders" / kind).iterdir())):
            target = federation / "folders" / ("Test" if number < 6 else "train") / kind / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
    test["folders"] = {f"Test/{path.parent.name}/{path.name}" for path in federation.glob("folders/Test/*/*")}
    files = sorted(f"{path.parent.name}/{path.name}" for path in federation.glob("column/*/*"))
    test["column"] = set(files[10:22])
    rows = [(file, file.split("/")[0], "test" if file in test["column"] else "train") for file in files]
    save_csv(federation / "column/labels.csv", [("file", "label", "split"), *rows])

    run = tmp_path / "run"
    summary = run_over_network(federation, run, method, **({"rounds": 1} if method == "fedavg" else {}))

    for site, expected in test.items():
        listed = csv.DictReader(io.StringIO(cli("labels", "export", run / "sites" / site, "--held-back").out))
        assert {row["file"] for row in listed} == expected
        score = summary["sites"][site]["score"]
        assert (score["basis"] == "held_back") == bool(expected)
        assert score["samples"] == (len(expected) or 32)
        assert octfl.evaluate(run, federation / site)["samples"] == score["samples"]
