import json
import shutil
import tempfile

import numpy as np
import pytest
from sklearn import metrics

import octfl
from octfl.data.class_map import ClassMap
from octfl.data.phantoms import CLASSES
from octfl.evaluation.cases import Answers
from octfl.evaluation.measures import measure
from octfl.evaluation.tally import Rubric
from octfl.models.referral import Referral
from tests.support import fingerprint

# The models take these for CNV, DME, DRUSEN and NORMAL, and the volume's first four frames likewise.
PICTURES = ["b2.png", "b10.png", "c.tif", "deep/er/d.png"]


@pytest.fixture
def table(tmp_path):
    def write(pictures=(), frames=()):
        rows = [f"{file},,{label},p{i // 2}" for i, (file, label) in enumerate(zip(PICTURES, pictures, strict=False))]
        rows += [f"volume.dcm,{frame},{label},p9" for frame, label in enumerate(frames, 1)]
        (tmp_path / "graded.csv").write_text("\n".join(["file,frame,label,patient", *rows]), encoding="utf-8")
        return tmp_path / "graded.csv"

    return write


def rates(found):
    return {name: [c["sensitivity"], c["specificity"], c["auc"]] for name, c in found["classes"].items()}


def test_the_measures_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels, patients = rng.choice(3, 300, p=[0.6, 0.3, 0.1]), np.arange(300) // 3
    probabilities = np.array([rng.dirichlet(1 + 2 * np.eye(3)[label]) for label in labels])
    predicted = probabilities.argmax(axis=1)

    found = measure(Answers(probabilities, labels, patients), Rubric(["a", "b", "c"], ["a", "b", "c"]))

    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert found["calibration"]["brier_score"] == pytest.approx(metrics.brier_score_loss(labels, probabilities))
    confusion = [list(row.values()) for row in found["confusion"].values()]
    assert confusion == metrics.confusion_matrix(labels, predicted).tolist()
    for c, name in enumerate("abc"):
        specificity, sensitivity = metrics.recall_score(labels == c, predicted == c, average=None)
        auc = metrics.roc_auc_score(labels == c, probabilities[:, c])
        assert rates(found)[name] == pytest.approx([sensitivity, specificity, auc])


def test_calibration_and_a_class_that_the_model_lacks_on_worked_values():
    probabilities, patients = np.array([[1, 0], [0.95, 0.05], [0.4, 0.6], [0.55, 0.45]]), np.arange(4)

    rubric = Rubric(["a", "b", "x"], ["a", "b"])

    found = measure(Answers(rubric.widened(probabilities), np.array([0, 2, 1, 0]), patients), rubric)

    assert (found["accuracy"], found["accuracy_on_known_classes"], found["unknown_classes"]) == (0.75, 1, ["x"])
    assert found["balanced_accuracy"] == pytest.approx(2 / 3)
    assert rates(found) == {"a": [1, 0.5, 0.75], "b": [1, 1, 1], "x": [0, None, None]}
    assert found["confusion"]["x"] == {"a": 1, "b": 0}
    calibration = found["calibration"]
    rows = [[row[key] for key in ("low", "samples", "confidence", "accuracy")] for row in calibration["reliability"]]
    np.testing.assert_allclose(rows, [[0.5, 2, 0.575, 1], [0.9, 2, 0.975, 0.5]])
    assert calibration["expected_calibration_error"] == pytest.approx((0.425 + 0.475) / 2)
    assert calibration["brier_score"] == pytest.approx((0 + 1.905 + 0.32 + 0.405) / 4)


@pytest.mark.parametrize(("referable", "sensitivity"), [(["wet", "dry"], 3 / 4), (["wet"], 1)])
def test_a_coarse_label_on_worked_values(referable, sensitivity):
    known = ["wet", "dry", "well"]
    rubric = Rubric([*known, "amd"], known, Referral(referable, 0.5), ClassMap({"amd": ["wet", "dry"]}))
    probabilities = np.array([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8], [0.9, 0.1, 0], [0.3, 0.6, 0.1], [0.05, 0.05, 0.9]])

    found = measure(Answers(rubric.widened(probabilities), np.array([0, 2, 3, 3, 3]), np.arange(5)), rubric)

    assert (found["accuracy"], found["accuracy_on_known_classes"], found["unknown_classes"]) == (0.8, 0.8, [])
    assert rates(found)["amd"] == pytest.approx([2 / 3, 1, 2 / 3])
    assert rates(found)["wet"] == [1, 1, 1]  # a case of amd may be wet, so it is not among the rest
    assert rates(found)["well"] == [1, 0.75, 0.75]
    assert found["referral"]["sensitivity"] == sensitivity
    assert [row["samples"] for row in found["calibration"]["reliability"]] == [2]
    assert found["calibration"]["expected_calibration_error"] == pytest.approx(0.2)
    assert found["calibration"]["brier_score"] == pytest.approx(0.06)


@pytest.mark.parametrize(
    ("given", "merged"),
    [
        ({"no": "HEALTHY"}, {"AMD": ["CNV", "DRUSEN"], "no": "HEALTHY"}),
        ({"NORMAL": "NO"}, {"AMD": ["CNV", "DRUSEN"], "NORMAL": "NO"}),
        ({"DRUSEN": "CNV"}, {"NO": "NORMAL", "AMD": "CNV", "DRUSEN": "CNV"}),
        ({"DRUSEN": None}, {"NO": "NORMAL", "AMD": None, "DRUSEN": None}),
    ],
)
def test_a_class_map_over_a_models_stays_unambiguous(given, merged):
    class_map = ClassMap(given).over(ClassMap({"NO": "NORMAL", "AMD": ["CNV", "DRUSEN"]}))

    class_map.check()
    assert class_map.setting == merged


def test_the_command_prints_the_contracts_json_and_leaves_no_trace(cli, models, scans, table, tmp_path, monkeypatch):
    labels, scratch = table(["CNV", "CNV", "DRUSEN", "NORMAL"]), tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("OCTFL_CACHE", str(scratch / "cache"))
    before = fingerprint(scans)

    result = cli("evaluate", models["linear"], scans, "--labels", labels, "--json", "--device", "cpu")

    found = json.loads(result.out)
    assert (result.status, found["samples"], found["patients"], found["unlabelled"]) == (0, 4, 2, 6)
    assert (found["accuracy"], found["balanced_accuracy"]) == (0.75, pytest.approx(2.5 / 3))
    assert (rates(found)["DME"], rates(found)["DRUSEN"]) == ([None, 0.75, None], [1, 1, 1])
    assert "There is no scan of DME" in found["notes"][0]
    assert found == octfl.evaluate(models["linear"], scans, labels=labels, device="cpu")
    assert (fingerprint(scans), list(scratch.iterdir())) == (before, [])


def test_a_hospitals_own_names_are_mapped_and_an_unknown_class_is_shown(cli, models, scans, table, tmp_path):
    site = {"data": "x", "state": "y", "labels": str(table(["wet", "dme", "hole", "poor"]))}
    (tmp_path / "site.yaml").write_text(
        json.dumps(site | {"spellings": {"wet": "CNV", "hole": "hole\x1b", "poor": "unlabelled"}})
    )

    result = cli("evaluate", models["linear"], scans, "--reading", tmp_path / "site.yaml")

    text = " ".join(result.out.split())
    for expected in ("3 scans of 2 patients", "accuracy 66.7%", "on known classes 100.0%", "'dme' as DME"):
        assert expected in text
    assert r"hole\x1b (unknown) 1 1 0.0%" in text
    assert r"hole\x1b 0 0 1 0" in text


def test_a_single_class_in_a_folder_has_no_auc(models, scans, tmp_path):
    (tmp_path / "DME").mkdir()
    for name in PICTURES[:2]:
        shutil.copy(scans / name, tmp_path / "DME")
    (tmp_path / "DME/cut.png").write_bytes((scans / "b2.png").read_bytes()[:200])

    found = octfl.evaluate(models["linear"], tmp_path)

    assert (found["accuracy"], found["balanced_accuracy"], list(found["left_out"])) == (0.5, 0.5, ["DME/cut.png"])
    assert (rates(found)["DME"], rates(found)["CNV"]) == ([0.5, None, None], [None, 0.5, None])
    for expected in ("Every scan is DME", "2 scans had no patient id", "cannot be read: 1 file"):
        assert expected in " ".join(found["notes"])


@pytest.mark.parametrize(
    ("frames", "healthy", "label"),
    [
        (["DME", "", "DME"], None, "DME"),
        (["NORMAL", "DME", "NORMAL"], None, None),
        (["NORMAL", "DME", "NORMAL"], "NORMAL", "DME"),
        (["NORMAL", "DME", "DRUSEN"], "NORMAL", None),
    ],
)
def test_a_volume_is_scored_once_if_its_scans_agree(models, scans, table, frames, healthy, label):
    options = {"per_volume": True, "healthy": healthy}

    found = octfl.evaluate(models["linear"], scans, labels=table(["CNV"], frames), **options)

    assert (found["samples"], found["unlabelled"]) == (2 if label else 1, 3)
    assert found["mixed_volumes"] == ([] if label else ["volume.dcm"])
    said = octfl.predict(models["linear"], scans, **options).rows[-1].label
    assert found["confusion"]["DME"] == {name: int(bool(label) and name == said) for name in CLASSES}


@pytest.mark.parametrize(
    ("pictures", "frames", "options", "message"),
    [
        ([""], [], [], "has no labelled scan"),
        (["AMD"], [], [], "knows none of the labels in"),
        ([], ["CNV", "NORMAL"], ["--per-volume"], "no volume with one label"),
        (["CNV"], [], ["--healthy", "NORMAL"], "Pass --per-volume too"),
    ],
)
def test_what_cannot_be_scored_is_refused(cli, models, scans, table, pictures, frames, options, message):
    result = cli("evaluate", models["linear"], scans, "--labels", table(pictures, frames), *options)
    assert (result.status, result.out, message in result.err) == (2, "", True), result.err
