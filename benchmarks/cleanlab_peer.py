"""cleanlab on the label check's own features, with all scans in one place."""

from pathlib import Path
from typing import Any

import numpy as np
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.preprocessing import scale

from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import patient_groups
from octfl.experiments.split.truth import read_truth, score_labels
from octfl.federation.layout import site_folders
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder

REGULARISATION = 0.001
"""scikit-learn's C. Of six values from 0.0001 to 0.1, it served cleanlab best on a seed that is not reported."""


def correct(federation: Path) -> dict[str, Any]:
    """Give each scan that cleanlab finds its likeliest class, from a classifier of other patients, and score that."""
    cache, weights, truth = Cache(user_cache()), trunk_weights(DINOV2, "imagenet"), read_truth(federation)
    scans, features, true = [], [], []
    for site, folder in site_folders(federation).items():
        own = take_inventory(folder, cache).scans
        features.append(Embedder(folder, own, cache, choose_compute("auto"))(DINOV2, weights, np.arange(len(own))))
        scans += own
        true += [truth[site, scan.file, scan.frame] for scan in own]
    classes, labels = np.unique([scan.label or "" for scan in scans], return_inverse=True)
    probabilities = cross_val_predict(
        LogisticRegression(C=REGULARISATION, max_iter=300, tol=1e-3),
        scale(np.concatenate(features).astype(np.float64)).astype(np.float32),
        labels,
        groups=patient_groups(scans),
        cv=StratifiedGroupKFold(5),
        method="predict_proba",
    )
    final = np.where(find_label_issues(labels, probabilities, n_jobs=1), probabilities.argmax(axis=1), labels)
    scores = score_labels({"all": list(zip(classes[labels].tolist(), classes[final].tolist(), true, strict=True))})
    return {"edits": int((final != labels).sum()), **{key: scores[key] for key in ("recovery", "precision")}}
