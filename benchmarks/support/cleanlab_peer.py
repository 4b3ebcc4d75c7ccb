"""cleanlab on the label check's own features, with all scans in one place."""

from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.preprocessing import scale

from benchmarks.support.features import features_of, scans_of
from benchmarks.support.results import Row
from octfl.data.cases import patient_groups
from octfl.experiments.split.truth import read_truth, score_labels
from octfl.federation.layout import site_folders

REGULARISATION = 0.001
"""scikit-learn's C. Of six values from 0.0001 to 0.1, it served cleanlab best on a seed that is not reported."""


def correct(federation: Path) -> Row:
    """Give each scan that cleanlab finds its likeliest class, from a classifier of other patients, and score that."""
    from cleanlab.filter import find_label_issues  # only measuring needs the extra `benchmarks`

    truth = read_truth(federation)
    scans = []
    features = []
    true_labels = []
    for site, folder in site_folders(federation).items():
        own = scans_of(folder)
        scans += own
        features.append(features_of(folder, own))
        true_labels += [truth[site, scan.file, scan.frame] for scan in own]
    classes, labels = np.unique([scan.label or "" for scan in scans], return_inverse=True)
    probabilities = cross_val_predict(
        LogisticRegression(C=REGULARISATION, max_iter=300, tol=1e-3),
        scale(np.concatenate(features).astype(np.float64)).astype(np.float32),
        labels,
        groups=patient_groups(scans),
        cv=StratifiedGroupKFold(5),
        method="predict_proba",
    )
    issues = find_label_issues(labels, probabilities, n_jobs=1)
    final = np.where(issues, probabilities.argmax(axis=1), labels)
    outcomes = zip(classes[labels].tolist(), classes[final].tolist(), true_labels, strict=True)
    scores = score_labels({"all": list(outcomes)})
    return {"edits": int((final != labels).sum()), "recovery": scores["recovery"], "precision": scores["precision"]}
