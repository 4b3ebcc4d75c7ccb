import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import octfl
from octfl.data.records import Preparation
from octfl.federation.config import CoordinatorConfig
from octfl.models.continuing import continued, earlier_model, matched_head
from octfl.models.heads import MahalanobisHead, head_of, with_head
from octfl.models.saved import save_model
from octfl.models.weights import build, weights_of
from tests.support import TINY

pytestmark = pytest.mark.usefixtures("tiny_network")
SMALL = Preparation("retina", 32)


def saved(folder, classes=("CNV", "DME", "NORMAL"), head=None):
    weights = weights_of(build("resnet18", len(classes), seed=1))
    weights = with_head(weights, weights_of(head)) if head else weights
    kind = head.kind if head else "linear"
    save_model(
        folder, weights, backbone="resnet18", head=kind, classes=classes, preparation=SMALL, origin={"run": "first"}
    )
    return weights


def test_rows_follow_their_names_and_a_new_class_starts_from_the_mean_row():
    old = {"weight": np.array([[1.0, 2], [3, 4], [8, 0]]), "bias": np.array([1.0, 2, 6])}
    new = {"weight": np.full((3, 2), 0.5), "bias": np.full(3, 0.25)}
    head = matched_head(old, ["CNV", "DME", "NORMAL"], new, ["normal", "RVO", "CNV"])
    assert head["weight"].tolist() == [[8, 0], [4.5, 2.5], [1, 2]]
    assert head["bias"].tolist() == [6, 3.25, 1]


def test_a_run_folder_a_model_folder_and_its_file_all_name_the_model(tmp_path):
    saved(folder := tmp_path / "run/model")
    (tmp_path / "coordinator.yaml").write_text("weights: {a: run, b: run/model, c: run/model/model.safetensors}")
    config = CoordinatorConfig.read(tmp_path / "coordinator.yaml")
    assert [earlier_model(config.source("weights", name)) for name in ("a", "b", "c", "none")] == [folder] * 3 + [None]
    with pytest.raises(octfl.InputError, match="holds no model"):
        earlier_model(tmp_path)
    (folder / "model.json").unlink()
    assert earlier_model(folder / "model.safetensors") is None


def test_the_notes_name_new_and_dropped_classes_and_another_preparation(tmp_path):
    weights = saved(tmp_path)
    start = continued(tmp_path, "resnet18", ["DME", "RVO"], Preparation("paper", 64), 0, keep_head=True)
    assert start.kept_head
    np.testing.assert_array_equal(start.weights["head.weight"][0], weights["head.weight"][1])
    assert "run first, and kept its head, with new rows for RVO, without the rows for CNV, NORMAL." in start.notes[0]
    assert "prepare=retina and image_size=32, and this run has prepare=paper and image_size=64" in start.notes[1]


@pytest.mark.parametrize(
    ("earlier", "keep", "why"),
    [
        ({"head": MahalanobisHead(256, 3)}, True, "its head is 'mahalanobis'"),
        ({"classes": ["A", "B"]}, True, "none of this run's classes"),
        ({}, False, "a head of its own"),
    ],
)
def test_a_head_that_cannot_be_kept_is_replaced_and_the_backbone_stays(earlier, keep, why, tmp_path):
    weights = saved(tmp_path, **earlier)
    start = continued(tmp_path, "resnet18", ["CNV", "DME"], SMALL, 0, keep_head=keep)
    assert (start.kept_head, list(head_of(start.weights)), len(start.weights["head.bias"])) == (
        False,
        ["weight", "bias"],
        2,
    )
    np.testing.assert_equal(with_head(start.weights, {}), with_head(weights, {}))
    assert why in start.notes[0]


def test_another_backbone_and_a_ridge_model_are_refused(tmp_path):
    saved(tmp_path)
    with pytest.raises(octfl.InputError, match="Set 'backbone' to resnet18"):
        continued(tmp_path, "squeezenet1_1", ["CNV", "DME"], SMALL, 0, keep_head=True)
    record = json.loads((tmp_path / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(record | {"head": "ridge", "backbone": "frozen:dinov2-small"}))
    with pytest.raises(octfl.InputError, match="no start for fine-tuning"):
        continued(tmp_path, "resnet18", ["CNV", "DME"], SMALL, 0, keep_head=True)


def test_a_run_goes_on_from_a_model_with_its_classes_in_another_order(federation, tmp_path):
    weights = saved(tmp_path / "first/model", ["NORMAL", "DRUSEN", "DME", "CNV"])
    settings = TINY | {"weights": str(tmp_path / "first"), "rounds": 1, "learning_rate": 1e-9, "frozen_stages": 2}

    summary = octfl.simulate(federation, out=tmp_path / "run", method="fedavg", engine="local", **settings)

    after = load_file(tmp_path / "run/model/model.safetensors")
    np.testing.assert_allclose(after["head.weight"], weights["head.weight"][::-1], atol=1e-6)
    assert summary["notes"][-1] == "Training went on from the model of run first, and kept its head."
