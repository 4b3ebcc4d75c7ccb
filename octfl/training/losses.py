"""Losses that methods share. Each returns one value per scan."""

import numpy as np
import torch
from torch.nn import functional


def log_prior(counts: np.ndarray) -> np.ndarray:
    """Shape (C,). The offset of logit adjustment, with counts floored at 1 so that it stays finite."""
    floored = np.maximum(counts, 1)
    return np.log(floored / floored.sum())


def cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """`targets` holds class numbers, (B,), or probabilities, (B, C)."""
    return functional.cross_entropy(logits, targets, reduction="none")


def distillation(logits: torch.Tensor, teacher_logits: torch.Tensor, temperature: float) -> torch.Tensor:
    """KL(softmax(teacher / temperature) ‖ softmax(logits))."""
    teacher = functional.log_softmax(teacher_logits / temperature, dim=1)
    return (teacher.exp() * (teacher - functional.log_softmax(logits, dim=1))).sum(dim=1)
