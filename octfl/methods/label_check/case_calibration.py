"""Calibrating the scores of whole cases, separately from those of slices.

Only the eyes' diagnoses can say how sure a case's scores are, where healthy ends, and that an eye with both CNV and
drusen is called CNV. The C + 2 weights of a `VolumeRule` are fitted by Newton's method on the sites' summed
derivatives. The first two multiply log-probabilities, and so set the sharpness.
"""

import numpy as np
from scipy.special import softmax

from octfl.federation.client.patients import patients_in
from octfl.federation.protocol.statistics import Aggregate
from octfl.methods.label_check.messages import Classifier
from octfl.methods.label_check.site_check import SiteCheck
from octfl.methods.ridge.calibration import label_shift
from octfl.models.volume_rule import first_calibration

_FEWEST_CASES = 20
"""With fewer cases at all sites together, the weights are not fitted."""
_PRIOR_SHARPNESS = 2.0
"""The prior mean is this multiple of the initial weights, since a case is surer than its slices."""
_LEAST_SHARPNESS = 1.0
"""Without this floor, wrong diagnoses flatten the scores, which then fail to show that the diagnoses are wrong."""
_CASES_FOR_FULL_SHARPNESS = 100
"""With fewer cases both shrink in proportion: the classifier may be poor, and if sure it would accuse clean sites."""
_SHARPNESS_PRECISION = 2.0
_OTHER_PRECISION = 0.25
_LONGEST_SHARPNESS_STEP = 0.5
_LONGEST_STEP = 3.0


def case_derivatives(terms: np.ndarray, calibration: np.ndarray, diagnoses: np.ndarray) -> np.ndarray:
    """The gradient of K cases' cross entropy, beside its Hessian. Shape (C + 2, C + 3).

    Args:
        terms: Shape (K, C, C + 2). Each case's `VolumeRule.terms`.
        diagnoses: Shape (K, C). Each case's target.
    """
    cases, classes = diagnoses.shape
    biases = label_shift(diagnoses, np.ones(cases), np.ones(classes))
    probabilities = softmax(terms @ calibration + biases, axis=1)
    flat_terms = terms.reshape(cases * classes, -1)
    expected_terms = np.einsum("kc,kcw->kw", probabilities, terms)
    gradient = (probabilities - diagnoses).ravel() @ flat_terms
    hessian = (flat_terms.T * probabilities.ravel()) @ flat_terms - expected_terms.T @ expected_terms
    return np.column_stack([gradient, hessian])


def next_calibration(calibration: np.ndarray | None, total: Aggregate | None) -> np.ndarray | None:
    """The weights after one Newton step on the total of the sites' `case_derivatives`, if that covers enough cases."""
    if not total or total.count < _FEWEST_CASES:
        return calibration
    rows = total.values
    initial = first_calibration(len(rows) - 2)
    weights = initial if calibration is None else calibration
    baseline = initial * min(total.count / _CASES_FOR_FULL_SHARPNESS, 1)
    precision = np.where(initial, _SHARPNESS_PRECISION, _OTHER_PRECISION)
    gradient = rows[:, 0] + precision * (weights - _PRIOR_SHARPNESS * baseline)
    step = np.linalg.solve(rows[:, 1:] + np.diag(precision), gradient)
    overshoot = max(1, np.abs(step[:2]).max() / _LONGEST_SHARPNESS_STEP, np.abs(step).max() / _LONGEST_STEP)
    weights = weights - step / overshoot
    weights[:2] = np.maximum(weights[:2], _LEAST_SHARPNESS * baseline[:2])
    return weights


def site_case_derivatives(check: SiteCheck, classifier: Classifier, diagnoses: np.ndarray) -> Aggregate | None:
    """The `case_derivatives` of a site's cases that have several slices. `diagnoses` are those of all its cases."""
    scans = check.scans
    rule = check.cases.rule(classifier.log_shares(), classifier.case_calibration)
    volumes = [rows for rows in check.cases.volumes if scans.shared[rows[0]] and check.judged_scans[rows[0]]]
    first_slices = [rows[0] for rows in volumes]
    if rule is None or patients_in(scans.groups[first_slices]) < max(scans.min_class_count, 1):
        return None
    probabilities = softmax(check.scores @ classifier.matrix, axis=1)
    terms = np.stack([rule.terms(probabilities[rows]) for rows in volumes])
    derivatives = case_derivatives(terms, np.array(rule.calibration), diagnoses[check.cases.of_scan[first_slices]])
    return scans.aggregate(derivatives, np.isin(np.arange(len(probabilities)), first_slices))
