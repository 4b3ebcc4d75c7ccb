import csv
import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import octfl
from octfl.data.phantoms import CLASSES
from octfl.data.records import Inventory, Scan
from octfl.inference.results import by_volume
from octfl.models.volume_rule import LeastHealthySlices
from tests.support import TINY, dicom, fingerprint


def table(result):
    return np.array([list(row.probabilities.values()) for row in result.rows])


@pytest.mark.parametrize("head", ["linear", "mahalanobis", "prototypes"])
def test_each_head_knows_its_scans_in_any_file(models, scans, head):
    found = octfl.predict(models[head], scans)

    assert [row.label for row in found.rows[:8]] == found.classes * 2
    np.testing.assert_allclose(table(found)[4:8], table(found)[:4], atol=1e-4)
    # The linear heads give logits 2 apart. The prototypes see the unit vector (3, -1, -1, -1) / √12, times 2.
    gap = 8 / 12**0.5 if head == "prototypes" else 2
    np.testing.assert_allclose(table(found)[:4].diagonal(), 1 / (1 + 3 * np.exp(-gap)), atol=1e-3)


def test_the_command_prints_the_contracts_csv_and_leaves_no_trace(cli, models, scans, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("OCTFL_CACHE", str(tmp_path / "cache"))
    before = fingerprint(scans)

    result = cli("predict", models["linear"], scans)

    header, *rows = csv.reader(io.StringIO(result.out))
    assert (result.status, header) == (0, ["file", "frame", "label", *CLASSES])
    pictures = [[file, "1"] for file in ("b2.png", "b10.png", "c.tif", "deep/er/d.png")]
    assert [row[:2] for row in rows] == pictures + [["volume.dcm", str(frame)] for frame in range(1, 7)]
    np.testing.assert_allclose(np.array([row[3:] for row in rows], float).sum(axis=1), 1, atol=1e-5)
    assert "notes.txt" in result.err
    assert fingerprint(scans) == before
    assert not list(tmp_path.iterdir())


def test_a_picture_that_is_no_scan_gets_no_class_and_no_say_in_its_volume(cli, models, scans, tmp_path):
    scan = np.asarray(Image.open(scans / "b10.png"))
    noise = np.random.default_rng(0).exponential(25, scan.shape).clip(0, 255).astype(np.uint8)
    for name, picture in {"black": scan * 0, "noise": noise, "scan": scan, "turned": scan.T}.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    dicom(np.stack([scan * 0, noise, scan])).save_as(tmp_path / "volume.dcm", enforce_file_format=True)

    result = cli("predict", models["linear"], tmp_path, "--per-volume", "--details")

    _, black, noisy, sound, turned, volume = csv.reader(io.StringIO(result.out))
    assert black[2:7] == noisy[2:7] == turned[2:7] == [""] * 5
    assert (sound[2], volume[2], volume[-1]) == ("DME", "DME", "3")
    np.testing.assert_allclose(np.array(volume[3:7], float), np.array(sound[3:7], float), atol=1e-4)
    assert "No class was given to 5 pictures" in result.err
    (tmp_path / "reading.yaml").write_text("classify_flawed: true")
    assert all(row.label for row in octfl.predict(models["linear"], tmp_path).rows)


def test_class_names_stay_text_in_a_spreadsheet(cli, models, scans):
    header, row = csv.reader(io.StringIO(cli("predict", models["prototypes"], scans / "b2.png").out))
    assert header[3:5] == ["'=CNV", "œdème, | *mild*"]
    assert row[:3] == ["b2.png", "1", "'=CNV"]


def test_the_mahalanobis_head_warns_of_its_probabilities(cli, models, scans):
    assert "uncalibrated" in cli("predict", models["mahalanobis"], scans / "b2.png").err


def test_a_damaged_file_and_a_senseless_table_stop_nothing(cli, models, scans, tmp_path):
    shutil.copy(scans / "b10.png", tmp_path / "good.png")
    (tmp_path / "cut.png").write_bytes((scans / "b2.png").read_bytes()[:200])
    (tmp_path / "labels.csv").write_text("no,such\ncolumns,here\n")

    result = cli("predict", models["linear"], tmp_path)

    assert result.status == 0
    assert [line.split(",")[:3] for line in result.out.splitlines()[1:]] == [["good.png", "1", "DME"]]
    assert "cut.png" in result.err
    assert list(octfl.predict(models["linear"], tmp_path).left_out) == ["cut.png"]


def test_a_volume_gets_one_row_and_a_lone_scan_keeps_its_own(cli, models, scans):
    each = table(octfl.predict(models["linear"], scans))

    _, *rows = csv.reader(io.StringIO(cli("predict", models["linear"], scans, "--per-volume").out))

    assert [row[:2] for row in rows[3:]] == [["deep/er/d.png", "1"], ["volume.dcm", ""]]
    np.testing.assert_allclose(np.array(rows[4][3:], float), each[4:].mean(axis=0), atol=1e-5)


def test_every_form_of_a_hospitals_export_gives_the_same_answers(models, scans, archive):
    folder, options = archive
    plain = table(octfl.predict(models["linear"], scans))[:2]

    each, volumes = (octfl.predict(models["linear"], folder, reading=options, per_volume=v) for v in (False, True))

    assert [row.label for row in each.rows] == ["CNV", "DME"] * 5
    np.testing.assert_allclose(table(each), np.tile(plain, (5, 1)), atol=0.02)
    assert {row.file for row in volumes.rows} == {"a.vol", "b.e2e", "IM0001", "heyex/list.xml", "screens/eye-1"}


def test_a_small_lesion_is_not_outvoted_when_the_healthy_class_is_named():
    inventory = Inventory(Path(), scans=[Scan("v.dcm", frame, "", volume="v.dcm") for frame in range(1, 11)])
    ill = np.array([0, 0, 0, 0, 0.9, 0.8, 0.4, 0, 0, 0])
    found = np.stack([ill, 1 - ill], axis=1)
    rules = (None, LeastHealthySlices(healthy=1))

    (mean,), (worst,) = (by_volume(inventory, ["DME", "NORMAL"], found, rule).rows for rule in rules)

    assert (mean.label, mean.probabilities["DME"]) == ("NORMAL", pytest.approx(0.21))
    assert (worst.label, worst.probabilities["DME"]) == ("DME", pytest.approx(0.7))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["{model}", "{empty}/absent"], "does not exist"),
        (["{model}", "{empty}"], "no readable scan"),
        (["{model}", "{scans}/notes.txt"], "notes.txt"),
        (["{empty}", "{scans}"], "holds no model"),
        (["{model}", "{scans}", "--reading", "{empty}/absent.yaml"], "absent.yaml"),
        (["{model}", "{scans}", "--device", "tpu"], "no device 'tpu'"),
        (["{model}", "{scans}", "--healthy", "NORMAL"], "--per-volume"),
        (["{model}", "{scans}", "--per-volume", "--healthy", "NORMAl"], "Did you mean 'NORMAL'?"),
    ],
)
def test_bad_input_is_refused_with_its_cause(cli, models, scans, tmp_path, arguments, words):
    result = cli("predict", *(a.format(model=models["linear"], scans=scans, empty=tmp_path) for a in arguments))
    assert (result.status, result.out) == (2, "")
    assert words in result.err


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 99}, "format version 99"),
        ({"sha256": "0"}, "does not match"),
        ({"classes": ["CNV", "DME"]}, "does not describe"),
        ({"head": "mahalanobis"}, "does not describe"),
        ({"prepare": "retna"}, "does not describe"),
        ({"image_size": "48"}, "does not describe"),
    ],
)
def test_a_changed_model_folder_is_refused(models, scans, tmp_path, change, words):
    record = shutil.copytree(models["linear"], tmp_path / "model") / "model.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(octfl.InputError, match=words):
        octfl.predict(tmp_path, scans)


@pytest.mark.usefixtures("tiny_network")
def test_a_runs_models_repeat_its_test_score_and_the_card_quotes_it(federation, tmp_path):
    run = tmp_path / "run"
    settings = TINY | {"rounds": 1, "mahalanobis_head": True}
    summary = octfl.simulate(federation, method="fedavg", engine="local", out=run, **settings)

    shared, personal = (
        np.mean([row.file.startswith(f"{row.label}/") for row in octfl.predict(model, federation / "test").rows])
        for model in (run, run / "sites/site-1/models" / summary["run"])
    )
    card = octfl.export_model(run, out=tmp_path / "bundle", format="monai-bundle").read_text()

    accuracy = summary["test"]["accuracy"]
    assert min(accuracy, personal) > 0.5
    assert shared == pytest.approx(accuracy, abs=0.06)  # the run may have scored in bf16, which can tip a scan or two
    assert f"On the central test set: accuracy {accuracy:.1%}" in card
    assert "Sites: 3," in card
    assert "site-1" not in card


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_agrees_with_the_cpu(models, scans):
    on_cpu, on_gpu = (table(octfl.predict(models["linear"], scans, device=device)) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-3)
