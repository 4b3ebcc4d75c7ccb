import json

import numpy as np
import pytest

import octfl
from octfl.audit.identity import record_source, recorded_reading
from octfl.audit.store import LabelStore
from octfl.common.errors import InputError
from tests.data.makers import inventory_of, labels, save
from tests.support import save_pictures

NAMES = ["CNV/1.png", "DME/2.png", "ERM/3.png", "pending/4.png"]
SPELLINGS = {"erm": None, "pending": "Unlabeled"}


@pytest.fixture
def data(tmp_path):
    save_pictures(tmp_path / "data", *NAMES)
    return tmp_path / "data"


def with_table(data, words):
    save(
        data / "labels.csv",
        "file,label\n" + "".join(f"{file},{word}\n" for file, word in zip(NAMES, words, strict=True)),
    )


def opened(state, inventory):
    store = LabelStore(state, "site", run="r", method="m", policy="apply", classes=["CNV", "DME"])
    store.open(inventory.scans, np.zeros(len(inventory.scans), bool), {})
    record_source(state, inventory)
    store.begin_round(0, None)
    return store


@pytest.mark.parametrize("table", [False, True])
def test_null_leaves_scans_out_and_unlabelled_keeps_them(table, data, cache):
    if table:
        with_table(data, ["CNV", "DME", "ERM", "pending"])
    inventory = inventory_of(data, cache, spellings=SPELLINGS)

    assert labels(inventory) == ["CNV", "DME", None]
    assert [item.file for item in inventory.left_out] == ["ERM/3.png"]
    assert "Left out 1 scan, since 'spellings' maps 'ERM' to null." in inventory.notes
    with pytest.raises(InputError, match="leaves no scan"):
        inventory_of(data, cache, spellings=dict.fromkeys(["CNV", "DME", "ERM", "pending"]))


@pytest.mark.parametrize("word", ["Ungradable", "poor quality", "can't be graded", "excluded", "not assessable"])
def test_no_method_learns_from_an_ungradable_scan_unless_the_site_asks(word, data, cache, tmp_path):
    with_table(data, ["CNV", "DME", word, "not graded"])
    assert opened(tmp_path / "a", inventory_of(data, cache)).excluded.tolist() == [False, False, True, False]
    assert not opened(tmp_path / "b", inventory_of(data, cache, spellings={word: "unlabelled"})).excluded.any()


def test_an_exported_table_still_leaves_those_scans_out(data, cache, tmp_path):
    with_table(data, ["CNV", "DME", "ERM", "pending"])
    opened(tmp_path / "state", inventory_of(data, cache, spellings=SPELLINGS))
    octfl.export_table(tmp_path / "state", out=tmp_path / "out.csv")
    again = inventory_of(data, cache, spellings=SPELLINGS, labels=tmp_path / "out.csv", skip_files=["labels.csv"])
    assert labels(again) == ["CNV", "DME", None]


def test_spellings_work_against_the_classes_that_site_init_wrote(data, cache):
    spellings = {"CNV": "wet AMD", "DME": "dme", "ERM": None, "pending": "unlabelled"}
    inventory = inventory_of(data, cache, classes=["CNV", "DME", "ERM"], spellings=spellings)
    assert labels(inventory) == ["wet AMD", "dme", None]


def test_a_state_of_a_release_remembers_that_null_meant_unlabelled(tmp_path):
    stored = {"format": 2, "folder": "data", "reading": {"spellings": {"wet": "CNV", "ERM": None}}}
    (tmp_path / "data.json").write_text(json.dumps(stored))
    assert recorded_reading(tmp_path).spellings == {"wet": "CNV", "ERM": "unlabelled"}
