"""How alike a site's scans are: to each other, by label, and to the other sites' scans."""

import numpy as np
from scipy.stats import rankdata

from octfl.data.records import numbered
from octfl.methods.label_check.messages import Transfer
from octfl.methods.label_check.site_check import SiteCheck
from octfl.methods.ridge.regression import CONSTANT, ridge_inverse

_FEWEST_OF_A_CLASS = 5
_MOST_SCANS = 1000
_PERMUTATIONS = 50


def mean_auc(scores: np.ndarray, members: np.ndarray) -> float | None:
    """The mean one-against-rest AUC, weighted by the size of the smaller side. None if no class has enough scans.

    Args:
        scores: Shape (N, C).
        members: Shape (N, C). Whether each scan is in each class.
    """
    positives = members.sum(axis=0)
    negatives = len(members) - positives
    usable = np.minimum(positives, negatives) >= _FEWEST_OF_A_CLASS
    if not usable.any():
        return None
    positives = positives[usable]
    negatives = negatives[usable]
    rank_sums = (rankdata(scores, axis=0) * members).sum(axis=0)[usable]
    areas = (rank_sums - positives * (positives + 1) / 2) / (positives * negatives)
    return float(np.average(areas, weights=np.minimum(positives, negatives)))


def _similarities(x: np.ndarray, solved: np.ndarray) -> np.ndarray:
    """x A⁻¹ x′ for each pair of scans, over its mean for a scan with itself, (N, N). `solved` is x A⁻¹."""
    products = solved @ x.T
    return products / np.diag(products).mean()


def _mean_or_zero(values: np.ndarray) -> float:
    return float(values.mean()) if values.size else 0.0


def class_separation(check: SiteCheck, rng: np.random.Generator) -> tuple[float, float | None]:
    """How much more similar two patients' scans are, in percent, if they have the same label.

    Also returns the z-score of that statistic when the cases' labels are permuted, or None if that changes nothing.
    """
    sample = rng.permutation(len(check.labels))[:_MOST_SCANS]
    x = check.fit.x[sample]
    groups = check.scans.groups[sample]
    different_patients = groups[:, None] != groups
    similarities = _similarities(x, x @ check.fit.regression.inverse)
    excess = (similarities - _mean_or_zero(similarities[different_patients])) * different_patients
    pairs = different_patients.astype(x.dtype)

    def mean_excess_within_labels(one_hot: np.ndarray) -> float:
        return float(np.vdot(one_hot, excess @ one_hot) / max(np.vdot(one_hot, pairs @ one_hot), 1))

    recorded = check.one_hot[sample].astype(x.dtype)
    observed = mean_excess_within_labels(recorded)
    cases = numbered(check.cases.of_scan[sample].tolist())
    case_labels = recorded[np.unique(cases, return_index=True)[1]]
    permuted = np.array([mean_excess_within_labels(rng.permutation(case_labels)[cases]) for _ in range(_PERMUTATIONS)])
    z = (observed - permuted.mean()) / permuted.std() if permuted.std() > 1e-7 else None
    return 100 * observed, z


def transfer_from_other_sites(
    check: SiteCheck, other_sums: np.ndarray, targets: np.ndarray, rng: np.random.Generator
) -> Transfer:
    """Score a sample of the site's scans with a classifier fitted to the other sites alone.

    Args:
        other_sums: Shape (D, C). The other sites' share of B.
        targets: Shape (N, C). The check's class probabilities for the site's scans.
    """
    sample = rng.permutation(np.flatnonzero(check.judged_scans))[:_MOST_SCANS]
    x = check.fit.x[sample]
    labels = check.labels[sample]
    groups = check.scans.groups[sample]
    likeliest = targets[sample].argmax(axis=1)
    solved = x @ ridge_inverse(check.fit.other_moments, x.dtype)
    scores = solved @ other_sums
    known_elsewhere = np.flatnonzero(other_sums[-1] / CONSTANT >= _FEWEST_OF_A_CLASS)
    return Transfer(
        leverage=np.median(np.einsum("nd,nd->n", solved, x)) / check.usual_leverage,
        offset=_mean_or_zero(_similarities(x, solved)[groups[:, None] != groups]),
        label_auc=mean_auc(scores[:, known_elsewhere], labels[:, None] == known_elsewhere),
        class_auc=mean_auc(scores[:, known_elsewhere], likeliest[:, None] == known_elsewhere),
        agreement=np.mean(scores.argmax(axis=1) == labels),
    )
