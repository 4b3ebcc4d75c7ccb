import pytest
import torch
from torch import nn

from octfl.models.int8 import Int8Linear, int8_works
from octfl.models.weights import seeded

pytestmark = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="needs a CPU with AVX2")


def test_pytorch_still_has_the_operators():
    assert int8_works()


def test_a_layer_is_close_to_float32_and_a_row_does_not_depend_on_its_batch():
    with seeded(0):
        layer = nn.Linear(384, 96)
        inputs = torch.randn(5, 7, 384) * torch.tensor([1, 1000, 0.01, 0, 1]).view(5, 1, 1)
    quantised = Int8Linear(layer.weight.detach(), layer.bias.detach())

    with torch.inference_mode():
        outputs = quantised(inputs)
        errors = (outputs - layer(inputs)).norm(dim=2) / layer(inputs).norm(dim=2)
        assert errors.max() < 0.02
        assert torch.equal(quantised(inputs[:1]), outputs[:1])


def test_a_pytorch_without_the_operators_is_noticed(monkeypatch):
    monkeypatch.setattr(torch.ops, "onednn", object())
    assert not int8_works.__wrapped__()
