"""Random streams that depend on what they are for, never on the order in which work runs."""

import hashlib
import json

import numpy as np


def stream(*key: int | str) -> np.random.Generator:
    """A generator for one key, such as (seed, site, round, purpose)."""
    return np.random.default_rng(int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()))


def draw_seed(rng: np.random.Generator) -> int:
    """A seed for a library that keeps its own generator."""
    return int(rng.integers(2**31))
