"""The accuracy of `concord-fast`'s classifier against the scans graded, in its own order and at random.

It fits in one process, on all sites' features together, with the product's own ridge, calibration and guesses.
"""

from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from scipy.special import softmax

from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.common.seeds import stream
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import patient_groups
from octfl.experiments.split.partition import TEST, partition
from octfl.experiments.split.unlabelling import keep_labels
from octfl.methods.common.vectors import one_hot
from octfl.methods.concord.fast.guessing import GUESS_WEIGHT, REFITS, grading_order, surest
from octfl.methods.label_check import calibration, ridge
from octfl.models.trunk_weights import trunk_weights
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder

DATA_SETS, ORDERS = ("octdl", "kermany"), ("ours", "random")
GRADED, SITES = (0, 20, 40, 100, 200, 400), 4


def embedded(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A data folder's features, class numbers and patient groups."""
    cache, trunk = Cache(user_cache()), "dinov2-small"
    scans = take_inventory(folder, cache).scans
    embed = Embedder(folder, scans, cache, choose_compute("cpu"))
    features = embed(trunk, trunk_weights(trunk, "imagenet"), np.arange(len(scans)))
    return features, np.unique([scan.label or "" for scan in scans], return_inverse=True)[1], patient_groups(scans)


def _calibrated(scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    for _ in range(6):
        terms = calibration.derivatives(scores, matrix, np.zeros(len(matrix)), targets, weights)
        matrix = calibration.newton_step(matrix, *terms)
    return matrix


def fit(
    features: np.ndarray, targets: np.ndarray, groups: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The training scans' left-out probabilities, which of them are familiar, and the `test` scans' classes.

    The `targets` of unlabelled scans are zeros.
    """
    known, weights = targets.sum(axis=1) > 0, np.zeros(len(groups))
    for part, weight in ((known, 1), (~known, GUESS_WEIGHT)):
        weights[part] = weight * ridge.patient_weights(groups[part])
    standard = ridge.mean_and_scale(ridge.power_sums(features[known], weights[known]))
    x, moments = ridge.standardised(features, *standard), ridge.second_moments
    first = ridge.LeavePatientOut(x[known], groups[known], weights[known], moments(x, weights * known))
    given, none = targets[known], np.zeros((x.shape[1], targets.shape[1]))
    matrix = _calibrated(first.scores(none, given), given, weights[known], calibration.first_matrix(given.shape[1]))
    scores = x @ (first.inverse @ first.sums(given))
    leverage: np.ndarray = np.einsum("nd,nd->n", x @ first.inverse, x)
    familiar = leverage <= np.quantile(first.leverage, 0.95)
    joint = ridge.LeavePatientOut(x, groups, weights, moments(x, weights))
    for _ in range(REFITS):
        targets = np.where(known[:, None], targets, softmax(scores @ matrix, axis=1))
        scores = joint.scores(none, targets)
        matrix = _calibrated(scores[known], given, weights[known], matrix)
    logits = ridge.standardised(test, *standard) @ (joint.inverse @ joint.sums(targets) @ matrix)
    return softmax(scores @ matrix, axis=1), familiar, logits.argmax(axis=1)


def curve(features: np.ndarray, labels: np.ndarray, groups: np.ndarray, seed: int, order: str) -> list[float]:
    """The test accuracy after each number of `GRADED` scans, from one patient in ten.

    The sites grade equal shares, from lists that are renewed at each number.
    """
    shape: dict[str, Any] = {"sites": SITES, "alpha": 5, "noisy_share": 0, "test_share": 0.2}
    place = partition(labels, groups, **shape, rng=stream(seed, "split")).place
    train, rng = place != TEST, stream(seed, "grading")
    known = keep_labels(labels, groups, place, 0.1, stream(seed, "labelled"))[train]
    truth, accuracies = one_hot(labels, labels.max() + 1)[train], []
    for more in (*np.diff(GRADED), 0):
        p, familiar, answers = fit(features[train], truth * known[:, None], groups[train], features[~train])
        accuracies.append(float(np.mean(answers == labels[~train])))
        for site in range(SITES):
            bare = np.flatnonzero(~known & (place[train] == site))
            patients = groups[train][bare]
            ours = grading_order(p[bare], patients, surest(p[bare], patients, familiar[bare]))
            known[bare[(ours if order == "ours" else rng.permutation(ours))[: more // SITES]]] = True
    return accuracies


def main() -> None:
    """Run what is not yet recorded, print the table, and draw it."""
    arguments = parser(__doc__, data=True, work=False)
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4, 5, 6, 7])
    arguments.add_argument("--figure", type=Path, help="a PNG file to draw the curves in")
    given = arguments.parse_args()
    sets = {data: embedded(given.data / data) for data in DATA_SETS}

    def measure(data: str, seed: int, order: str) -> dict[str, Any]:
        return {"graded": GRADED, "accuracy": curve(*sets[data], seed, order)}

    for seed, data, order in product(given.seeds, DATA_SETS, ORDERS):
        measure_once("grading", {"data": data, "seed": seed, "order": order}, measure)
    means = {}
    for data, order in product(DATA_SETS, ORDERS):
        rows = [r["accuracy"] for r in recorded("grading") if (r["case"]["data"], r["case"]["order"]) == (data, order)]
        means[data, order] = [mean(column) for column in zip(*rows, strict=True)]
    print_table(["data", "order", *map(str, GRADED)], [[f"`{d}`", order, *row] for (d, order), row in means.items()])
    if given.figure:
        draw(means, given.figure)


def draw(means: dict[tuple[str, str], list[float]], path: Path) -> None:
    """Draw both orders' curves for each data set."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, data in zip(figure.subplots(1, len(DATA_SETS)), DATA_SETS, strict=True):
        for order, label, style in zip(ORDERS, ("in octfl's order", "at random"), ("o-", "s--"), strict=True):
            axes.plot(GRADED, 100 * np.array(means[data, order]), style, label=label)
        axes.set(title=data, xlabel="further scans graded", ylabel="test accuracy, %")
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
