"""What becomes of edits, decisions and withdrawals when a site's files or its table change after a run."""

import csv
import io
import shutil

import numpy as np
import openpyxl
import pytest

import octfl
from octfl.audit.identity import record_source
from octfl.audit.proposal import Doubts, Proposal
from octfl.audit.store import LabelStore
from octfl.audit.withdrawn import read_withdrawn
from octfl.data.records import Scan
from tests.audit.history import WHO
from tests.data.makers import inventory_of
from tests.support import save_pictures

HEADER = "file,label,patient\n"
ROWS = {"a.png": "DME,MRN7000", "b.png": "DME,MRN7001", "c.png": "DME,MRN7002", "d.png": "DME,mrn7000"}


class Clinic:
    """Four scans, after a run in which the method changed c.png to CNV and a person b.png."""

    def __init__(self, root, cache, cli):
        self.data = root / "data"
        self.state = root / "state"
        self._cache = cache
        self._cli = cli
        save_pictures(self.data, *ROWS)
        self.write_table()
        self.run("r1").propose(Proposal(np.array([1, 1, 0, 1]), "why"))
        octfl.decide(self.state, "b.png", "relabel", label="CNV", **WHO)

    def write_table(self, changes=()):
        rows = ROWS | dict(changes)
        (self.data / "labels.csv").write_text(HEADER + "".join(f"{file},{rest}\n" for file, rest in rows.items()))

    def run(self, name):
        inventory = inventory_of(self.data, self._cache)
        store = LabelStore(self.state, "site", run=name, method="m", policy="apply", classes=["CNV", "DME", "ERM"])
        store.open(inventory.scans, np.zeros(len(inventory.scans), bool), {})
        record_source(self.state, inventory, self._cache.root)
        store.begin_round(1, None)
        return store

    def replace(self, file, patient):
        save_pictures(self.data.parent, patient)
        shutil.move(self.data.parent / patient, self.data / file)

    def exported(self, column="label_source"):
        printed = self._cli("labels", "export", self.state, "--table").out
        return {row["file"]: row[column] for row in csv.DictReader(io.StringIO(printed))}


@pytest.fixture
def clinic(tmp_path, cache, cli):
    return Clinic(tmp_path, cache, cli)


def test_a_decision_and_an_edit_lapse_when_another_scan_takes_the_file_name(clinic):
    assert list(clinic.exported().values()) == ["original", "reviewer", "method", "original"]
    clinic.replace("b.png", "new-1")
    clinic.replace("c.png", "new-2")
    clinic.write_table({"b.png": "DME,new-1", "c.png": "DME,new-2"})
    assert set(clinic.exported().values()) == {"original"}
    assert set(clinic.exported("reviewed_label").values()) == {"DME"}
    rows = octfl.export_labels(clinic.state)[1:3]
    assert [(row.patient, row.label, row.source) for row in rows] == [
        ("new-1", "DME", "original"),
        ("new-2", "DME", "original"),
    ]
    assert [row.label for row in octfl.export_labels(clinic.state, run="r1")] == ["DME", "CNV", "CNV", "DME"]


@pytest.mark.parametrize("patient", ["new-1", "MRN7001"])
def test_training_and_review_take_no_decision_to_the_scan_that_took_the_file_name(clinic, patient):
    clinic.replace("b.png", "new-1")
    clinic.write_table({"b.png": f"DME,{patient}"})

    store = clinic.run("r2")

    assert (store.current.tolist(), store.decided.any()) == ([1, 1, 1, 1], False)
    with pytest.raises(octfl.InputError, match="Nobody has decided"):
        octfl.decide(clinic.state, "b.png", "undo", **WHO)
    with pytest.raises(octfl.InputError, match="removed or replaced"):
        octfl.decide(clinic.state, "b.png", "keep", run="r1", **WHO)


def test_they_follow_their_pictures_when_files_swap_names(clinic):
    for source, target in (("a.png", "x"), ("b.png", "a.png"), ("x", "b.png")):
        (clinic.data / source).rename(clinic.data / target)
    assert list(clinic.exported().values()) == ["reviewer", "original", "method", "original"]


def test_a_new_source_label_ends_an_edit_and_is_pointed_out_beside_a_decision(clinic):
    clinic.write_table({"b.png": "ERM,MRN7001", "c.png": "ERM,MRN7002"})
    assert list(clinic.exported("reviewed_label").values()) == ["DME", "CNV", "ERM", "DME"]
    assert "has changed since" in clinic.exported("review_note")["b.png"]
    assert [row.label for row in octfl.export_labels(clinic.state)] == ["DME", "CNV", "ERM", "DME"]
    assert clinic.run("r2").current.tolist() == [1, 0, 2, 1]


def test_the_list_of_suspects_follows_moves_and_drops_scans_that_have_changed(clinic):
    store = clinic.run("r2")
    store.propose(Proposal(store.given, "why", doubts=Doubts(np.full(4, 2), np.array([0.4, 0.3, 0.2, 0.1]))))
    (clinic.data / "a.png").rename(clinic.data / "moved.png")
    clinic.replace("c.png", "new-1")
    clinic.write_table({"moved.png": ROWS["a.png"], "c.png": "DME,new-1", "d.png": "ERM,mrn7000"})

    assert [row.file for row in octfl.list_suspects(clinic.state)] == ["moved.png", "b.png"]
    assert [row.file for row in octfl.list_suspects(clinic.state, run="r2")] == list(ROWS)


def test_the_labels_are_exported_when_the_files_can_no_longer_be_read(clinic, cli):
    for picture in clinic.data.glob("*.png"):
        picture.unlink()
    result = cli("labels", "export", clinic.state)
    assert (result.status, "could not be compared" in result.err) == (0, True)
    assert "b.png,1,DME,CNV,reviewer" in result.out


def test_an_earlier_run_keeps_the_patient_whose_file_name_was_taken(clinic):
    clinic.replace("b.png", "new-1")
    clinic.write_table({"b.png": "DME,new-1"})
    clinic.run("r2")

    def second_row(run):
        row = octfl.export_labels(clinic.state, run=run)[1]
        return row.patient, row.label

    assert (second_row("r1"), second_row("r2")) == (("MRN7001", "CNV"), ("new-1", "DME"))
    assert octfl.withdraw_patient(clinic.state, patient="MRN7001", by="A. Tester").scans == 1


@pytest.mark.parametrize("file_deleted", [False, True])
def test_a_withdrawn_patients_row_is_gone_from_the_table(clinic, file_deleted):
    octfl.withdraw_patient(clinic.state, patient="MRN7001", by="A. Tester")
    if file_deleted:
        (clinic.data / "b.png").unlink()
    assert list(clinic.exported()) == ["a.png", "c.png", "d.png"]


def test_a_withdrawn_patient_is_on_no_sheet_of_an_exported_workbook(clinic, tmp_path):
    book = openpyxl.Workbook()
    for line in (clinic.data / "labels.csv").read_text().splitlines():
        book.active.append(line.split(","))
    book.create_sheet("Visits").append(["MRN7001", "2024-03-11"])
    book.save(tmp_path / "labels.xlsx")
    octfl.withdraw_patient(clinic.state, patient="MRN7001", by="A. Tester")

    octfl.export_table(clinic.state, labels=tmp_path / "labels.xlsx", out=tmp_path / "back.xlsx")

    cells = {cell for sheet in openpyxl.load_workbook(tmp_path / "back.xlsx") for row in sheet.values for cell in row}
    assert ("MRN7002" in cells, "MRN7001" in cells) == (True, False)


@pytest.mark.parametrize(("answer", "left"), [("--any-case", "bc"), ("--exact-case", "bcd")])
def test_an_id_that_differs_only_in_case_is_asked_about(clinic, cli, answer, left):
    command = ("site", "withdraw", clinic.state, "--patient", "MRN7000", "--by", "A. Tester")
    asked = cli(*command)
    assert (asked.status, "mrn7000" in asked.err, len(clinic.exported())) == (2, True, 4)

    assert cli(*command, answer).status == 0

    assert list(clinic.exported()) == [f"{name}.png" for name in left]
    assert [row.file for row in octfl.export_labels(clinic.state)] == [f"{name}.png" for name in left]


def test_a_later_scan_in_another_case_stays_out_until_a_person_says_otherwise(clinic):
    later = Scan("e.png", 1, "e" * 64, patient="mrn7001")
    octfl.withdraw_patient(clinic.state, patient="MRN7001", by="A. Tester")
    assert read_withdrawn(clinic.state).covers(later)
    octfl.withdraw_patient(clinic.state, patient="MRN7001", by="A. Tester", any_case=False)
    assert not read_withdrawn(clinic.state).covers(later)
