"""`octfl check`: one hospital's list, with no federation."""

import csv
import io
import shutil

import pytest

import octfl
from tests.audit.history import WHO
from tests.support import fingerprint, save_pictures


@pytest.fixture
def data(phantoms, tmp_path):
    """Sixty phantoms, with a table outside their folder in which 0.png, a CNV, is recorded as NORMAL."""
    folder = tmp_path / "Eye clinic"
    folder.mkdir()
    pictures = [path for kind in ("CNV", "NORMAL") for path in sorted((phantoms / kind).iterdir())[:30]]
    rows = ["file,label,patient"]
    for number, path in enumerate(pictures):
        shutil.copy(path, folder / f"{number}.png")
        rows.append(f"{number}.png,{path.parent.name if number else 'NORMAL'},p{number}")
    (tmp_path / "grades.csv").write_text("\n".join(rows))
    return folder


@pytest.mark.slow
def test_a_hospital_gets_its_list_and_a_second_check_loses_nothing(data, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = tmp_path / "run/sites/Eye-clinic"
    before = fingerprint(data)

    first = cli("check", data, "--out", "run", "--labels", "grades.csv")

    assert (first.status, "octfl review run/sites/Eye-clinic" in first.out) == (0, True)
    listed = list(csv.DictReader(io.StringIO(cli("labels", "suspects", state).out)))
    assert len(listed) == 60
    assert [listed[0][name] for name in ("file", "label", "likely_label")] == ["0.png", "NORMAL", "CNV"]
    assert {row.source for row in octfl.export_labels(state)} == {"original"}
    report = (tmp_path / "run/report.html").read_text()
    assert ("of 60 labels" in report, "coordinator" in report, "0.png" in report) == (True, False, False)

    octfl.decide(state, "0.png", "accept", label="CNV", **WHO)
    octfl.decide(state, "1.png", "exclude", **WHO)
    octfl.withdraw_patient(state, patient="p2", by="A. Tester")
    monkeypatch.chdir(data)
    summary = octfl.check_labels(data, out=tmp_path / "run")

    assert summary["sites"]["Eye-clinic"]["samples"] == 59
    rows = [(row.file, row.label, row.source) for row in octfl.export_labels(state)[:3]]
    assert rows == [("0.png", "CNV", "reviewer"), ("1.png", None, "reviewer"), ("3.png", "CNV", "original")]
    assert octfl.verify_audit(state, heads=tmp_path / "run/audit-heads.jsonl", labels=True).heads
    assert fingerprint(data) == before

    log = (state / "audit.jsonl").read_bytes()
    (tmp_path / "crop.yaml").write_text("format: 1\nlabels: grades.csv\ncrop: {left: 4}")
    with pytest.raises(octfl.InputError, match="2 decisions there would lapse"):
        octfl.check_labels(data, out=tmp_path / "run", reading=tmp_path / "crop.yaml")
    with pytest.raises(octfl.InputError, match="holds the check of"):
        octfl.check_labels(shutil.copytree(data, tmp_path / "other"), out=tmp_path / "run")
    assert (state / "audit.jsonl").read_bytes() == log


def test_a_folder_with_other_content_and_data_of_one_class_are_refused(tmp_path, cli):
    save_pictures(tmp_path, *(f"data/CNV/{number}.png" for number in range(12)), "notes/a.png")

    taken = cli("check", tmp_path / "data", "--out", tmp_path / "notes")
    one_class = cli("check", tmp_path / "data", "--out", tmp_path / "run")

    assert (taken.status, "another --out" in taken.err) == (2, True)
    assert (one_class.status, "only one class" in one_class.err) == (2, True)
