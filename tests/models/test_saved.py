import hashlib
import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save

from octfl.data.records import BAND
from octfl.models.frozen import frozen_model_weights
from octfl.models.heads import LogisticHead, RidgeHead
from octfl.models.saved import load_model
from octfl.models.trunks import feature_count, new_trunk
from octfl.models.weights import weights_of
from octfl.storage.migrations.model import upgrade_state

TRUNK = "resnet18-lite"


@pytest.fixture(scope="module")
def private_head():
    """A private run's head as 0.2.0 stored it: a ridge head whose matrix projects out one direction."""
    rng = np.random.default_rng(0)
    size = feature_count(TRUNK)
    direction = np.append(rng.normal(size=size), 0)
    direction /= np.linalg.norm(direction)
    tensors = {
        "scale": np.append(np.full(size, size**-0.5), 0.3),
        "shift": np.zeros(size + 1),
        "coefficients": rng.normal(size=(2, size + 1)),
        "inverse": np.diag(np.append(np.ones(size), 0)) - np.outer(direction, direction),
        "unfamiliar_above": np.ones(1),
        "unsure_below": np.full(1, 0.7),
    }
    return {name: values.astype(np.float32) for name, values in tensors.items()}


@pytest.mark.parametrize(("privacy", "kind"), [({}, RidgeHead), ({"epsilon": 3, "delta": 1e-5}, LogisticHead)])
def test_a_frozen_model_of_format_2_gives_the_same_logits_without_its_matrix(private_head, privacy, kind, tmp_path):
    content = save(frozen_model_weights(weights_of(new_trunk(TRUNK)), private_head))
    record = {"format": 2, "classes": ["A", "B"], "backbone": TRUNK, "head": "ridge", **privacy}
    record |= {"prepare": BAND.mode, "image_size": BAND.size, "sha256": hashlib.sha256(content).hexdigest()}
    (tmp_path / "model.safetensors").write_bytes(content)
    (tmp_path / "model.json").write_text(json.dumps(record))
    features = torch.from_numpy(np.random.default_rng(1).normal(size=(8, feature_count(TRUNK)))).float()

    saved = load_model(tmp_path)

    head = saved.network.head
    assert (type(head), saved.record["backbone"]) == (kind, f"frozen:{TRUNK}")
    inputs = np.column_stack([features, np.ones(8)]) * private_head["scale"]
    np.testing.assert_allclose(head(features), inputs @ private_head["coefficients"].T, atol=1e-5)
    assert max(tensor.numel() for tensor in head.state_dict().values()) == private_head["coefficients"].size
    if kind is LogisticHead:
        leverage = np.einsum("ni,ij,nj->n", inputs, private_head["inverse"], inputs)
        np.testing.assert_allclose(head.novelty(head.inputs(features)), leverage, rtol=1e-4)


@pytest.mark.parametrize(
    ("tensor", "settings", "kind"),
    [
        ("head.weight", {}, "linear"),
        ("head.0.weight", {}, "projector"),
        ("head.prototypes", {}, "prototypes"),
        ("head.inverse", {"epsilon": None}, "ridge"),
        ("head.inverse", {"epsilon": 3}, "logistic"),
    ],
)
def test_an_earlier_checkpoint_is_given_its_kind_of_head(tensor, settings, kind):
    assert upgrade_state({"weights": {tensor: np.diag([0.0, 1, 0])}}, settings)["head_kind"] == kind
