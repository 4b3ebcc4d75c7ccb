"""Helpers for comparing formulas with values worked out by hand."""

import numpy as np
import torch


def rows(*values):
    return torch.tensor(values, dtype=torch.float64)


def labels(*values):
    return torch.tensor(values)


def close(found, expected, tolerance=1e-5):
    found = found.detach().numpy() if isinstance(found, torch.Tensor) else np.asarray(found, dtype=float)
    np.testing.assert_allclose(found.squeeze(), expected, atol=tolerance, rtol=0)
