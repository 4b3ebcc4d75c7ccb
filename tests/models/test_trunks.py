import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import octfl
from octfl.models import sources, trunks
from octfl.models.trunk_weights import trunk_weights
from octfl.models.weights import load_weights


def test_pooling_gives_the_mean_and_deviation_of_the_inner_and_the_outer_rows():
    maps = torch.tensor([1.0] * 5 + [2, 5, 8]).view(1, 1, 8, 1).repeat(1, 1, 1, 4)
    assert trunks.pool(maps)[0].tolist() == pytest.approx([1, 0, 5, 6**0.5], abs=1e-3)


def test_a_download_with_another_hash_is_refused():
    with pytest.raises(octfl.InputError, match="does not have the hash"):
        sources.download(sources.RESNET18._replace(sha256="0" * 64), "")


def test_dinov2s_file_gives_the_same_trunk_as_the_hub_and_keeps_six_blocks(tmp_path):
    save_file(sources.download(sources.DINOV2_SMALL, ""), tmp_path / "dinov2.safetensors")

    published, from_file = (trunk_weights(trunks.DINOV2, s) for s in ("imagenet", tmp_path / "dinov2.safetensors"))

    np.testing.assert_equal(published, from_file)
    assert {key.split(".")[2] for key in published if ".blocks." in key} == set("012345")


def test_the_default_trunk_has_the_weights_and_the_features_of_timms_dinov2(tmp_path):
    save_file(sources.download(sources.DINOV2_SMALL, ""), tmp_path / "dinov2.safetensors")
    images = torch.rand(2, 1, 112, 224)
    weights = []
    features = []
    for name in (trunks.DINOV2, "timm:vit_small_patch14_dinov2"):
        weights.append(trunk_weights(name, tmp_path / "dinov2.safetensors"))
        network = trunks.new_trunk(name)
        load_weights(network, weights[-1])
        features.append(trunks.pool_all(network(images)))

    np.testing.assert_equal(*weights)
    assert torch.equal(*features)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_any_timm_network_is_a_trunk_and_weights_of_another_are_refused(name, tmp_path):
    torch.save(timm.create_model(name).state_dict(), file := tmp_path / "weights.pth")

    load_weights(network := trunks.new_trunk(f"timm:{name}"), trunk_weights(f"timm:{name}", file))

    (maps,) = network(torch.rand(2, 1, 112, 224))
    assert (maps.shape[2:], trunks.pool(maps).shape) == ((7, 14), (2, trunks.feature_count(f"timm:{name}")))
    with pytest.raises(octfl.InputError, match=r"weights.pth do not fit timm:test_efficientnet"):
        trunk_weights("timm:test_efficientnet", file)


def test_a_network_that_needs_a_square_is_refused_before_any_site_tries_it(tmp_path):
    torch.save(timm.create_model("levit_128s").state_dict(), tmp_path / "weights.pth")
    with pytest.raises(octfl.InputError, match="cannot take a scan of 112 × 224"):
        trunk_weights("timm:levit_128s", tmp_path / "weights.pth")
