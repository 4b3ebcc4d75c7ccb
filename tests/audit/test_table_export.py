import csv
import io
import json
import re

import numpy as np
import openpyxl
import pytest

import octfl
from octfl.audit.identity import record_source
from octfl.audit.proposal import Proposal
from octfl.audit.store import LabelStore
from octfl.common.errors import InputError
from tests.audit.history import WHO
from tests.data.makers import VOLUME, inventory_of, labels, rewritten_workbook, save, save_eyes
from tests.support import dicom, fingerprint

NEW = ["reviewed_label", "label_source", "decided_by", "decided_at", "review_note"]
TABLE = "Clinic list\nMRN;Side;Final grade;Note\n007;OD;wet;=1+1\n007;OS;DME;-0.5\n008;OD;DME;\n009;OD;DME;gone\n"
OPTIONS = {"columns": {"patient": "MRN", "label": "Final grade"}, "spellings": {"wet": "CNV"}}


def run(data, cache, edits=(), **options):
    """A state beside `data`, after a run in which a method gave CNV to the scans numbered `edits`."""
    inventory, state = inventory_of(data, cache, **options), data.with_name("state")
    store = LabelStore(state, "site", run="r1", method="concord", policy="apply", classes=["CNV", "DME"])
    store.open(inventory.scans, np.zeros(len(inventory.scans), bool), {})
    record_source(state, inventory)
    store.begin_round(1, None)
    store.propose(Proposal(np.where(np.isin(np.arange(len(store.given)), edits), 0, store.given), "why"))
    return state


@pytest.fixture
def data(tmp_path):
    save_eyes(tmp_path / "data", "007_L", "007_R", "008_R")
    return save(tmp_path / "data/labels.csv", TABLE).parent


def test_the_sites_own_table_comes_back_with_who_decided_what_and_when(data, cache, cli):
    state, before = run(data, cache, edits=[2], **OPTIONS), fingerprint(data)
    octfl.decide(state, "007_R.dcm", "relabel", label="DME", by="=Dr Ö", reason="fluid")

    printed = re.sub(r"20\d\d-\d\d-\d\dT\d\d:\d\d:\d\dZ", "TIME", cli("labels", "export", state, "--table").out)

    assert printed.splitlines() == [
        "Clinic list",
        "MRN;Side;Final grade;Note;" + ";".join(NEW),
        "007;OD;wet;'=1+1;DME;reviewer;'=Dr Ö;TIME;",
        "007;OS;DME;-0.5;DME;original;;;",
        "008;OD;DME;;CNV;method;concord;TIME;",
        "009;OD;DME;gone;;;;;",
    ]
    assert fingerprint(data) == before


def test_a_state_that_recorded_no_reading_options_still_exports_its_table(data, cache, tmp_path):
    state = run(data, cache, edits=[2], **OPTIONS)
    (state / "data.json").write_text(json.dumps({"format": 1, "folder": str(data), "crop": None}))
    (tmp_path / "reading.yaml").write_text(json.dumps(OPTIONS))
    assert octfl.export_table(state, out=tmp_path / "back.csv", reading=tmp_path / "reading.yaml") == 1


@pytest.mark.parametrize("name", ["back.csv", "back.xlsx"])
def test_the_table_that_comes_back_loads_again_and_is_exported_over_its_own_columns(name, data, cache, tmp_path):
    state = run(data, cache, edits=[2], **OPTIONS)
    assert octfl.export_table(state, out=tmp_path / name) == 1
    reviewed = {"patient": "MRN", "label": "reviewed_label"}
    assert labels(inventory_of(data, cache, labels=tmp_path / name, columns=reviewed, ignore_columns="Final*")) == [
        *("DME", "CNV", "CNV")
    ]
    octfl.export_table(state, out=tmp_path / "again.csv", labels=tmp_path / name)
    assert (tmp_path / "again.csv").read_text(encoding="utf-8").count("reviewed_label") == 1
    with pytest.raises(InputError, match="the name of a new"):
        octfl.export_table(state, out=tmp_path / name)


def test_a_workbook_keeps_its_cells_and_sheets_and_gets_columns_of_text_for_each_eye(data, cache, tmp_path):
    (data / "labels.csv").unlink()
    book = openpyxl.Workbook()
    for row in (["patient", "dx_od", "dx_os"], [7, "CNV", "DME"]):
        book.active.append(row)
    book.active["A2"].number_format = "000"
    book.create_sheet("Totals")["A1"] = "=1+1"
    book.save(data / "labels.xlsx")
    octfl.decide(state := run(data, cache), "007_L.dcm", "exclude", by="=Dr", reason="blurred")

    octfl.export_table(state, out=tmp_path / "back.xlsx")

    back = openpyxl.load_workbook(tmp_path / "back.xlsx")
    cells = {head.value: cell for head, cell in zip(*back.active.iter_rows(), strict=True)}
    assert (cells["patient"].value, cells["patient"].number_format, back["Totals"]["A1"].value) == (7, "000", "=1+1")
    assert (cells["reviewed_label_od"].value, cells["reviewed_label_os"].value) == ("CNV", None)
    assert (cells["decided_by_os"].value, cells["decided_by_os"].data_type) == ("=Dr", "s")
    assert cells["review_note_os"].value == "Left out of training"


def test_a_row_whose_scans_now_differ_gets_no_label_and_a_scan_without_a_row_is_named(data, cache, cli):
    save(data / "v", dicom(VOLUME, PatientID="1"))
    save(data / "labels.csv", "file,label\nv,DME\n")
    state = run(data, cache, edits=[4])
    octfl.decide(state, "008_R.dcm", "relabel", label="DME", **WHO)

    result = cli("labels", "export", state, "--table")

    (row,) = csv.DictReader(io.StringIO(result.out))
    assert (row["reviewed_label"], row["review_note"]) == ("", "Its scans differ: DME 2, CNV 1")
    assert "no row for 1 scan with a new or confirmed label: 008_R.dcm" in result.err


def test_a_plain_export_loads_as_the_table_whatever_the_sites_columns_and_spellings(data, cache, cli, tmp_path):
    options = OPTIONS | {"spellings": {"wet": "DME", "DME": "CNV"}}
    exported = save(tmp_path / "export.csv", cli("labels", "export", run(data, cache, [1], **options)).out)
    assert labels(inventory_of(data, cache, **options)) == ["CNV", "DME", "CNV"]
    exported.write_text(exported.read_text().replace("008_R.dcm,1,CNV,CNV", "008_R.dcm,1,CNV,DME"))
    assert labels(inventory_of(data, cache, labels=exported, **options)) == ["CNV", "CNV", "DME"]


def test_class_folders_have_no_table_to_write(tmp_path, cache, cli):
    save_eyes(tmp_path / "data/CNV", "1_R")
    assert "come from no table" in cli("labels", "export", run(tmp_path / "data", cache), "--table").err


def test_a_withdrawn_patients_rows_are_left_out(data, cache, cli):
    state = run(data, cache, edits=[2], **OPTIONS)
    record_source(state, inventory_of(data, cache, **OPTIONS), cache.root)
    octfl.withdraw_patient(state, patient="008", by="A. Tester")

    rows = cli("labels", "export", state, "--table").out.splitlines()[2:]
    assert [row.split(";")[0] for row in rows] == ["007", "007", "009"]
    assert b"008_R" not in (cache.folder / "index.sqlite").read_bytes()


def test_a_workbook_keeps_its_formulas_and_what_they_gave(data, cache, tmp_path):
    (data / "labels.csv").unlink()
    rows = [
        ["MRN", "Side", "Final grade", "Note"],
        ["007", "OD", "=X", "=N"],
        ["007", "OS", "DME", "=B"],
        ["008", "OD", "=Y", "=E"],
    ]
    stored = {
        b'"C2"><f>X</f><v />': b'"C2" t="str"><f>IF(1&lt;2,"wet","DME")</f><v>wet</v>',
        b'"C4"><f>Y</f><v />': b'"C4" t="str"><f>C3</f><v>DME</v>',
        b'"D2"><f>N</f><v />': b'"D2"><f t="shared" ref="D2:D2" si="0">1/8</f><v>0.125</v>',
        b'"D3"><f>B</f><v />': b'"D3" t="b"><f>1=1</f><v>1</v>',
        b'"D4"><f>E</f><v />': b'"D4" t="str"><f t="array" ref="D4">"a&amp;b"</f><v>a&amp;b</v>',
    }
    rewritten_workbook(data / "labels.xlsx", rows, "xl/worksheets/sheet1.xml", stored)

    octfl.export_table(run(data, cache, edits=[2], **OPTIONS), out=tmp_path / "out.xlsx")

    values = openpyxl.load_workbook(tmp_path / "out.xlsx", data_only=True).active
    shown = [row[2:5] for row in values.iter_rows(min_row=2, values_only=True)]
    assert shown == [("wet", 0.125, "CNV"), ("DME", True, "DME"), ("DME", "a&b", "CNV")]
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["C2"].value == '=IF(1<2,"wet","DME")'
