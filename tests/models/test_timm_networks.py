import json

import numpy as np
import pytest
import timm
import torch

import octfl
from octfl.data.records import Preparation
from octfl.models.continuing import continued
from octfl.models.saved import save_model
from octfl.models.weights import build, initial_weights, network_of, weights_of
from tests.support import TINY

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.mark.parametrize(("name", "widths"), [("test_resnet", (48, 192, 96)), ("test_vit", (64, 64, 64))])
def test_features_equal_timms_own_on_the_normalised_grey_image(name, widths, tmp_path):
    stock = timm.create_model(name).eval()
    torch.save(stock.state_dict(), tmp_path / "stock.pth")
    images = torch.rand(2, 1, 160, 160)
    mean, deviation = (torch.tensor(stock.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    last = stock.forward_features((images - mean) / deviation)

    weights = initial_weights(f"timm:{name}", 4, tmp_path / "stock.pth", 0, remedy="", size=160)
    ours = network_of(f"timm:{name}", 4, weights).eval()

    torch.testing.assert_close(ours.features(images), last[:, 1:].mean(1) if last.ndim == 3 else last.mean((2, 3)))
    assert tuple(stage.shape[1] for stage in ours.pooled(images)) == ours.widths == widths


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("test_resnet", ("conv1.", "bn1.", "layer1.")),
        ("test_vit", ("cls_token", "pos_embed", "patch_embed.", "blocks.0.", "blocks.1.")),
    ],
)
def test_one_frozen_stage_is_the_stem_and_the_first_quarter(name, frozen):
    model = build(f"timm:{name}", 2, size=32)
    model.freeze(2)
    model.train().freeze(1)
    for key, parameter in model.network.named_parameters():
        assert parameter.requires_grad != key.startswith(frozen)
    for key, layer in model.network.named_modules():
        assert not isinstance(layer, torch.nn.BatchNorm2d) or layer.training != f"{key}.".startswith(frozen)


def test_a_vits_model_goes_on_at_another_image_size(tmp_path):
    old, classes = weights_of(build("timm:test_vit", 2, seed=1, size=32)), ["A", "B"]
    save_model(
        tmp_path,
        old,
        backbone="timm:test_vit",
        head="linear",
        classes=classes,
        preparation=Preparation("paper", 32),
        origin={},
    )
    new = continued(tmp_path, "timm:test_vit", classes, Preparation("paper", 48), 0, keep_head=True).weights
    assert {key for key in old if not np.array_equal(old[key], new[key])} == {"image_size", "network.pos_embed"}
    assert network_of("timm:test_vit", 2, new)(torch.rand(1, 1, 48, 48)).shape == (1, 2)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("timm:resnet19", "none", "timm has no network 'resnet19'"),
        ("timm:test_vit", "imagenet", "downloads no weights"),
    ],
)
def test_an_unknown_network_and_a_download_are_refused(name, source, message):
    with pytest.raises(octfl.InputError, match=message):
        initial_weights(name, 2, source, 0, remedy="")


@pytest.mark.parametrize(("method", "name"), [("fedgrc", "test_vit"), ("fedrg", "test_resnet")])
@pytest.mark.slow
def test_a_method_trains_a_timm_network_into_a_model_that_predicts(method, name, federation, tmp_path):
    torch.save({"model": timm.create_model(name).state_dict()}, file := tmp_path / "weights.pth")
    settings = TINY | {"backbone": f"timm:{name}", "weights": str(file), "rounds": 2}

    summary = octfl.simulate(federation, out=tmp_path / "run", method=method, engine="local", **settings)

    assert not summary["missing"]
    assert json.loads((tmp_path / "run/model/model.json").read_text())["backbone"] == f"timm:{name}"
    assert len(octfl.predict(tmp_path / "run", federation / "test").rows) == len(list(federation.glob("test/*/*")))
