import shutil

import numpy as np
import pytest

import octfl
from octfl.audit.identity import register
from octfl.audit.store import LabelStore
from octfl.data.inventory.folder import take_inventory
from tests.data.makers import SCAN, VOLUME, save
from tests.support import dicom, save_pictures


@pytest.fixture
def ids(tmp_path, cache):
    def of(folder):
        scans = take_inventory(folder, cache).scans
        return dict(zip([(s.file, s.frame) for s in scans], register(tmp_path / "state", "s", scans), strict=True))

    return of


def test_ids_survive_moving_the_folder_adding_scans_and_renaming_files(tmp_path, ids):
    save_pictures(tmp_path / "data", "A/2.png", "A/3.png", "Drusen/4.png")
    save(tmp_path / "data/A/v", dicom(VOLUME))
    shutil.copy(tmp_path / "data/Drusen/4.png", tmp_path / "data/Drusen/5.png")
    before = ids(tmp_path / "data")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    renamed = {"A/v": "A/w", "A/3.png": "A/three.png", "Drusen/4.png": "DRUSEN/4.png", "Drusen/5.png": "DRUSEN/5.png"}
    for old, new in renamed.items():
        (moved / new).parent.mkdir(exist_ok=True)
        (moved / old).rename(moved / new)
    save_pictures(moved, "A/1.png")
    shutil.copy(moved / "A/2.png", moved / "A/copy.png")

    after = ids(moved)

    assert {place: after[renamed.get(place[0], place[0]), place[1]] for place in before} == before
    assert len(set(after.values())) == len(before) + 2
    save(moved / "A/3.png", SCAN[::-1].copy())
    later = ids(moved)
    assert later.pop(("A/3.png", 1)) not in after.values()
    assert later == after


def test_a_decision_outlives_a_move_and_lapses_when_the_pixels_change(tmp_path, cache):
    def labels_of_a_run(folder, run):
        scans = take_inventory(folder, cache).scans
        store = LabelStore(tmp_path / "state", "s", run=run, method="m", policy="apply", classes=["A", "B"])
        store.open(scans, np.zeros(len(scans), bool), {})
        store.begin_round(0, None)
        return store.current.tolist()

    save_pictures(tmp_path / "data", "A/1.png", "A/2.png")
    labels_of_a_run(tmp_path / "data", "first")
    for file in ("A/1.png", "A/2.png"):
        octfl.decide(tmp_path / "state", file, "relabel", label="B", by="tester", reason="fluid")
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    (moved / "A/1.png").rename(moved / "A/10.png")
    save(moved / "A/2.png", SCAN)

    assert labels_of_a_run(moved, "second") == [0, 1]
