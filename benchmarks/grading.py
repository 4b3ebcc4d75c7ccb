"""The accuracy of `concord-fast`'s classifier against the scans graded, in its own order and at random.

It fits in one process, on all sites' features together, with the product's own ridge, calibration and guesses.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
from scipy.special import softmax

from benchmarks.support.features import features_of, scans_of
from benchmarks.support.results import Case, Row, grouped, print_table
from octfl.common.seeds import stream
from octfl.data.cases import patient_groups
from octfl.experiments.split.partition import TEST, partition
from octfl.experiments.split.unlabelling import keep_labels
from octfl.methods.concord.unlabelled.client import GUESS_WEIGHT
from octfl.methods.concord.unlabelled.ranking import grading_order, surest
from octfl.methods.concord.unlabelled.server import REFITS
from octfl.methods.ridge import calibration, regression

SEEDS = (4, 5, 6, 7)
GRADED = (0, 20, 40, 100, 200, 400)
_SITES = 4
_NEWTON_STEPS = 6


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, data, order in product(seeds, ("octdl", "kermany"), ("ours", "random")):
        yield {"data": data, "seed": seed, "order": order}


def _calibrated(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    for _ in range(_NEWTON_STEPS):
        terms = calibration.derivatives(scores, matrix, np.zeros(len(matrix)), targets, weights)
        matrix = calibration.newton_step(matrix, *terms)
    return matrix


def _fit(
    features: np.ndarray, targets: np.ndarray, groups: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the training scans' left-out probabilities, which of them are familiar, and the `test` scans' classes.

    The `targets` of unlabelled scans are zeros.
    """
    known = targets.sum(axis=1) > 0
    given = targets[known]
    weights = np.zeros(len(groups))
    weights[known] = regression.patient_weights(groups[known])
    weights[~known] = GUESS_WEIGHT * regression.patient_weights(groups[~known])
    mean, scale = regression.mean_and_scale(regression.power_sums(features[known], weights[known]))
    x = regression.standardised(features, mean, scale)
    no_other_sites = np.zeros((x.shape[1], targets.shape[1]))

    moments = regression.second_moments(x, weights * known)
    labelled = regression.LeavePatientOut(x[known], groups[known], weights[known], moments)
    matrix = calibration.initial_matrix(given.shape[1])
    matrix = _calibrated(labelled.scores(no_other_sites, given), given, weights[known], matrix)
    scores = x @ (labelled.inverse @ labelled.sums(given))
    leverage: np.ndarray = np.einsum("nd,nd->n", x @ labelled.inverse, x)
    familiar = leverage <= np.quantile(labelled.leverage, 0.95)

    joint = regression.LeavePatientOut(x, groups, weights, regression.second_moments(x, weights))
    for _ in range(REFITS):
        targets = np.where(known[:, None], targets, softmax(scores @ matrix, axis=1))
        scores = joint.scores(no_other_sites, targets)
        matrix = _calibrated(scores[known], given, weights[known], matrix)
    logits = regression.standardised(test, mean, scale) @ (joint.inverse @ joint.sums(targets) @ matrix)
    return softmax(scores @ matrix, axis=1), familiar, logits.argmax(axis=1)


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """Start from one patient in ten. The sites grade equal shares, from lists that are renewed at each point."""
    folder = data / case["data"]
    scans = scans_of(folder)
    features = features_of(folder, scans)
    classes, labels = np.unique([scan.label or "" for scan in scans], return_inverse=True)
    groups = patient_groups(scans)
    split_rng = stream(case["seed"], "split")
    place = partition(labels, groups, sites=_SITES, alpha=5, noisy_share=0, test_share=0.2, rng=split_rng).place
    train = place != TEST
    known = keep_labels(labels, groups, place, 0.1, stream(case["seed"], "labelled"))[train]
    truth = np.eye(len(classes))[labels[train]]

    rng = stream(case["seed"], "grading")
    accuracies = []
    for more in (*np.diff(GRADED), 0):
        probabilities, familiar, answers = _fit(
            features[train], truth * known[:, None], groups[train], features[~train]
        )
        accuracies.append(float(np.mean(answers == labels[~train])))
        for site in range(_SITES):
            unlabelled = np.flatnonzero(~known & (place[train] == site))
            patients = groups[train][unlabelled]
            proposed = surest(probabilities[unlabelled], patients, familiar[unlabelled])
            order = grading_order(probabilities[unlabelled], patients, proposed)
            if case["order"] == "random":
                order = rng.permutation(order)
            known[unlabelled[order[: more // _SITES]]] = True
    return {"graded": GRADED, "accuracy": accuracies}


def report(rows: list[Row]) -> None:
    lines = []
    for key, runs in grouped(rows, "data", "order").items():
        means = np.mean([run["accuracy"] for run in runs], axis=0)
        lines.append([*key, *(f"{accuracy:.1%}" for accuracy in means)])
    print_table(["data", "order", *(f"{count} graded" for count in GRADED)], lines)
