"""Linear layers in 8-bit integers, for x86 CPUs that lack bf16.

Each token has a scale of its own and integer sums are exact, so a scan's features do not depend on its batch.
"""

from functools import cache

import torch
from torch import nn

_LEVELS = 255
_LARGEST_WEIGHT = 63  # AVX2 adds pairs of products in 16 bits, which larger weights would overflow


class Int8Linear(nn.Module):
    """A frozen `nn.Linear` with a scale for each output, and a scale and offset for each row of its input."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        super().__init__()
        # Input channels with small weights tend to have large values, so each is rescaled to even out both.
        self._balance = weight.square().mean(dim=0).pow(0.25).clamp_min(1e-6)
        weight = weight / self._balance
        self._scales = weight.abs().amax(dim=1).clamp_min(1e-12) / _LARGEST_WEIGHT
        integers = (weight / self._scales[:, None]).round()
        self._row_sums = integers.sum(dim=1) * self._scales
        self._packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._bias = bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.flatten(0, -2) * self._balance
        lowest = rows.amin(dim=1, keepdim=True)
        step = (rows.amax(dim=1, keepdim=True) - lowest).clamp_min_(1e-12) / _LEVELS
        integers = rows.sub_(lowest - step / 2).div_(step).to(torch.uint8)
        sums = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 0, self._packed, self._scales, self._zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        outputs = sums.mul_(step).addcmul_(lowest, self._row_sums).add_(self._bias)
        return outputs.unflatten(0, inputs.shape[:-1])


@cache
def int8_works() -> bool:
    """Whether this CPU and PyTorch can run an `Int8Linear`. Its two oneDNN operators are no stable part of PyTorch."""
    if not torch.cpu.get_capabilities().get("avx2"):
        return False
    inputs = torch.tensor([[1.0, 2.0]])
    try:
        identity = Int8Linear(torch.eye(2), torch.zeros(2))
        return torch.allclose(identity(inputs), inputs, atol=0.01)
    except (AttributeError, RuntimeError):
        return False


def with_int8_layers(network: nn.Module) -> nn.Module:
    """Replace the network's linear layers, whose weights must be final."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear):
            network.set_submodule(name, Int8Linear(layer.weight.detach(), layer.bias.detach()))
    return network
