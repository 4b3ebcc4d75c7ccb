import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import octfl
from octfl.data.phantoms import CLASSES
from octfl.data.records import Inventory, Scan
from octfl.inference.results import Doubts, by_volume
from octfl.models.volume_rule import LeastHealthySlices, VolumeRule
from tests.support import save_pictures

RULE = VolumeRule.of(1, np.log([0.5, 0.5]))


def answer(ill, rule=None):
    inventory = Inventory(Path(), scans=[Scan("v", frame, "", volume="v") for frame in range(1, len(ill) + 1)])
    found, doubts = np.column_stack([ill, 1 - np.array(ill)]), Doubts(0.5, np.zeros(len(ill)))
    (row,) = by_volume(inventory, ["DME", "NORMAL"], found, rule, doubts).rows
    return row.label, round(row.probabilities["DME"], 2), row.details.slice


def test_the_models_rule_the_mean_and_healthy_each_give_their_own_answer():
    ill = [0, 0, 0, 0, 0.8, 0.9, 0.4, 0, 0, 0]
    assert answer(ill)[:2] == ("NORMAL", 0.21)
    assert answer(ill, rule=RULE) == ("DME", 0.85, 6)
    assert answer(ill, LeastHealthySlices(healthy=1)) == ("DME", 0.7, 6)


def test_the_slice_named_in_a_healthy_volume_is_the_most_suspicious():
    assert answer([0, 0.1, 0.3, 0, 0, 0, 0, 0, 0, 0], rule=RULE) == ("NORMAL", 0.2, 3)


def test_the_slice_is_named_by_its_frame_in_one_file_and_by_its_place_in_a_series():
    frames = [Scan("v", frame, "", volume="v", position=-frame) for frame in (2, 3, 4)]
    series = [Scan(name, 1, "", volume="s", position=place) for name, place in zip("abc", (7, 9, 8), strict=True)]
    found, doubts = np.array([[0.1, 0.9], [0.9, 0.1], [0.2, 0.8]] * 2), Doubts(0.5, np.zeros(6))
    found[:3] = found[[1, 0, 2]]
    rows = by_volume(Inventory(Path(), scans=frames + series), ["DME", "NORMAL"], found, RULE, doubts).rows
    assert [row.details.slice for row in rows] == [2, 3]


@pytest.fixture
def with_rule(models, tmp_path):
    """The linear model, with a rule by which any volume is DME."""
    model = shutil.copytree(models["linear"], tmp_path / "model")
    record, calibration = json.loads((model / "model.json").read_text()), np.zeros(6)
    calibration[2 + record["classes"].index("DME")] = 20
    rule = VolumeRule.of(record["classes"].index("NORMAL"), np.zeros(4), calibration)
    (model / "model.json").write_text(json.dumps(record | rule.as_record(record["classes"])))
    return model


def test_predict_and_evaluate_read_the_rule_from_the_model(with_rule, models, scans, tmp_path):
    (tmp_path / "data/DME").mkdir(parents=True)
    shutil.copy(scans / "volume.dcm", tmp_path / "data/DME")
    slices = [list(row.probabilities.values()) for row in octfl.predict(models["linear"], tmp_path / "data").rows]
    by_mean = CLASSES[np.mean(slices, axis=0).argmax()]

    for model, label, accuracy in ((with_rule, "DME", 1), (models["linear"], by_mean, 0)):
        assert [row.label for row in octfl.predict(model, tmp_path / "data", per_volume=True).rows] == [label]
        assert octfl.evaluate(model, tmp_path / "data", per_volume=True)["accuracy"] == accuracy
    overruled, plain = (
        octfl.predict(m, scans, per_volume=True, healthy="NORMAL") for m in (with_rule, models["linear"])
    )
    assert overruled.rows == plain.rows


def test_a_damaged_rule_is_named(with_rule, scans, cli):
    record = with_rule / "model.json"
    record.write_text(record.read_text().replace('"share": 0.2', '"share": 7'))
    result = cli("predict", with_rule, scans, "--per-volume")
    assert (result.status, "damaged 'volume_rule'" in result.err) == (2, True)


@pytest.mark.slow
def test_both_exports_carry_the_rule(with_rule, scans, tmp_path):
    from octfl.inference.runners.with_onnx import OnnxModel

    expected = octfl.predict(with_rule, scans, per_volume=True).rows[-1]
    card = octfl.export_model(with_rule, out=tmp_path / "onnx", format="onnx")
    found = OnnxModel(tmp_path / "onnx/model.onnx").predict(scans, per_volume=True).rows[-1]
    assert (found.file, found.probabilities) == ("volume.dcm", pytest.approx(expected.probabilities, abs=1e-4))
    assert "the 20% of its B-scans that show it most, and NORMAL on" in card.read_text(encoding="utf-8")

    octfl.export_model(with_rule, out=tmp_path / "bundle", format="monai-bundle")
    options = ["--config_file", "configs/inference.json", "--dataset_dir", scans, "--per_volume"]
    subprocess.run([sys.executable, "-m", "monai.bundle", "run", *options], cwd=tmp_path / "bundle", check=True)
    assert (tmp_path / "bundle/results/predictions.csv").read_text().splitlines()[-1].startswith("volume.dcm,,DME,")


def test_details_go_without_a_stale_or_missing_table_and_use_one_that_the_reading_options_name(
    models, tmp_path, caplog
):
    save_pictures(tmp_path / "data", "a.png")
    (tmp_path / "data/labels.csv").write_text("file,label,patient\ngone.png,CNV,P0\n")
    (tmp_path / "grades.csv").write_text("file,label,patient\na.png,CNV,P1\n")
    (tmp_path / "options.yaml").write_text("labels: grades.csv\n")

    (stale,) = octfl.predict(models["linear"], tmp_path / "data", details=True).rows
    (tmp_path / "data/labels.csv").unlink()
    (named,) = octfl.predict(models["linear"], tmp_path / "data", details=True, reading=tmp_path / "options.yaml").rows
    (tmp_path / "grades.csv").unlink()
    (lost,) = octfl.predict(models["linear"], tmp_path / "data", details=True, reading=tmp_path / "options.yaml").rows

    assert [row.details.patient for row in (stale, named, lost)] == [None, "P1", None]
    assert caplog.text.count("--details goes without the label table") == 2


def test_a_folder_that_has_one_row_is_one_volume(with_rule, tmp_path):
    save_pictures(tmp_path / "data", "eye/a.png", "eye/b.png", "c.png")
    (tmp_path / "data/labels.csv").write_text("file,label,patient\neye,DME,P0\nc.png,CNV,P1\n")
    found = octfl.evaluate(with_rule, tmp_path / "data", per_volume=True)
    assert (found["samples"], found["classes"]["DME"]["sensitivity"]) == (2, 1)
    assert [row.file for row in octfl.predict(with_rule, tmp_path / "data", per_volume=True).rows] == ["c.png", "eye"]
