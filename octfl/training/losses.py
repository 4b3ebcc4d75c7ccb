"""Losses that methods share. Each returns one value per scan unless it says otherwise."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

_LOG_OF_ZERO = -1e4
_REVERSE_FLOOR = math.log(1e-4)


def log_prior(counts: np.ndarray, *, drop_absent: bool = False) -> np.ndarray:
    """The offset of logit adjustment, (C,). An absent class counts as one scan, or drops out of the softmax."""
    floored = np.maximum(counts, 1)
    if drop_absent:
        return np.where(counts > 0, np.log(floored / max(counts.sum(), 1)), _LOG_OF_ZERO)
    return np.log(floored / floored.sum())


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross entropy against `targets`, which holds class numbers, (B,), or probabilities, (B, C)."""
    return functional.cross_entropy(logits, targets, reduction="none")


def symmetric_cross_entropy(
    logits: torch.Tensor, labels: torch.Tensor, forward: float = 0.1, reverse: float = 1.0
) -> torch.Tensor:
    """Cross entropy plus its reverse, in which ln 1e-4 stands in for ln 0."""
    plain = cross_entropy(logits, labels)
    return forward * plain - reverse * _REVERSE_FLOOR * (1 - torch.exp(-plain))


def entropy(logits: torch.Tensor) -> torch.Tensor:
    """The entropy of the softmax."""
    logs = logits.log_softmax(dim=1)
    return -(logs.exp() * logs).sum(dim=1)


def distillation(
    logits: torch.Tensor, teacher_logits: torch.Tensor, temperature: float, classes: torch.Tensor | float = 1.0
) -> torch.Tensor:
    """KL(softmax(teacher / temperature) ‖ softmax(logits)), summed over the classes where `classes` is 1."""
    teacher = functional.log_softmax(teacher_logits / temperature, dim=1)
    return (classes * teacher.exp() * (teacher - functional.log_softmax(logits, dim=1))).sum(dim=1)


def jensen_shannon(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The Jensen-Shannon divergence between rows of probabilities."""
    middle = ((first + second) / 2 + 1e-10).log()

    def from_middle(rows: torch.Tensor) -> torch.Tensor:
        return (rows * ((rows + 1e-10).log() - middle)).sum(dim=1)

    return (from_middle(first) + from_middle(second)) / 2


def sharpen(probabilities: torch.Tensor, temperature: float) -> torch.Tensor:
    """Sharpen probabilities, (B, C): raise each row to the power 1 / temperature, and scale it to sum 1."""
    powers = probabilities ** (1 / temperature)
    return powers / powers.sum(dim=1, keepdim=True)


def dots(rows: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """The dot products `rows @ others.T`, in full precision also under autocast."""
    with torch.autocast(rows.device.type, enabled=False):
        return rows @ others.T


def contrastive(units: torch.Tensor, groups: torch.Tensor, temperature: float) -> torch.Tensor:
    """The contrastive loss, which draws each unit vector to the others of its group. It must have at least one."""
    itself = torch.eye(len(units), dtype=torch.bool, device=units.device)
    logs = (dots(units, units) / temperature).masked_fill(itself, _LOG_OF_ZERO).log_softmax(dim=1)
    partners = (groups[:, None] == groups) & ~itself
    return -(logs * partners).sum(dim=1) / partners.sum(dim=1)


def mixer(share: float, partners: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Make a mixup function, which blends each row of a tensor with the row that `partners` names."""
    return lambda rows: share * rows + (1 - share) * rows[partners]


def squared_drift(model: torch.nn.Module) -> Callable[[], torch.Tensor]:
    """A function that gives one number: the squared distance of the model's parameters from where they are now."""
    pairs = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    return lambda: torch.stack([functional.mse_loss(now, then, reduction="sum") for now, then in pairs]).sum()
