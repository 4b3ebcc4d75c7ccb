import numpy as np

from octfl.methods.published.fedsir import spectral


def classes_in_subspaces(rng, labels):
    """Each class has its own mean and spreads along 20 of 64 axes of its own."""
    scale = np.full((3, 64), 0.02)
    for c in range(3):
        scale[c, 20 * c : 20 * c + 20] = 0.3
    return np.eye(64)[20 * labels] * 3 + 0.2 + rng.normal(size=(len(labels), 64)) * scale[labels]


def subspaces(rng, flip=1):
    views = {
        c: [spectral.class_spectrum(classes_in_subspaces(rng, np.full(n, c))) for n in (120, 150)] for c in range(3)
    }
    for first, _ in views.values():
        first.directions.vectors *= flip
    return {c: spectral.consensus_subspace(view) for c, view in views.items()}
