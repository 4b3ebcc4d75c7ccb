import numpy as np
import pytest
import torch
import torchvision
from safetensors.numpy import save_file

from octfl.common.errors import InputError
from octfl.models.backbones import BACKBONES
from octfl.models.weights import build, initial_weights, load_weights


@pytest.mark.parametrize("name", BACKBONES)
def test_features_equal_torchvisions_own_on_the_grey_image_repeated_three_times(name, tmp_path):
    torch.manual_seed(0)
    stock = torchvision.models.get_model(BACKBONES[name].network).eval()
    torch.save(stock.state_dict(), tmp_path / "stock.pth")
    seen = []
    last = stock.get_submodule(BACKBONES[name].stages[-1].split()[-1])
    last.register_forward_hook(lambda _, __, output: seen.append(output.mean(dim=(2, 3))))
    images = torch.rand(2, 1, 64, 64)
    stock((images * 2 - 1).expand(-1, 3, -1, -1))

    ours = build(name, 4).eval()
    load_weights(ours, initial_weights(name, 4, tmp_path / "stock.pth", 0, remedy=""))

    assert ours(images).shape == (2, 4)
    torch.testing.assert_close(ours.features(images), seen[0], rtol=1e-3, atol=1e-4 * seen[0].abs().max().item())


def test_an_earlier_runs_model_can_be_the_start_for_other_classes(tmp_path):
    earlier = initial_weights("squeezenet1_1", 4, "none", 1, remedy="")
    save_file(earlier, tmp_path / "model.safetensors")
    start = initial_weights("squeezenet1_1", 2, tmp_path / "model.safetensors", 2, remedy="")
    np.testing.assert_array_equal(start["stages.0.0.weight"], earlier["stages.0.0.weight"])
    assert start["head.weight"].shape == (2, 512)
    with pytest.raises(InputError, match="do not fit resnet18"):
        initial_weights("resnet18", 2, tmp_path / "model.safetensors", 2, remedy="")


def test_a_file_that_is_not_weights_is_named(tmp_path):
    (tmp_path / "notes.pth").write_text("not tensors")
    with pytest.raises(InputError, match=r"notes\.pth"):
        initial_weights("resnet18", 2, tmp_path / "notes.pth", 0, remedy="")
