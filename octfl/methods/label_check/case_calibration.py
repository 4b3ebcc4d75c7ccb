"""Calibrating the scores of whole cases apart from those of slices.

Only the eyes' diagnoses can say how sure a case's scores are, where healthy ends, and that an eye with both CNV and
drusen is called CNV. The C + 2 weights of a `VolumeRule` are fitted like the slices' M, by Newton's method on sums.
"""

from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.data.cases import healthy_class
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Record
from octfl.federation.server.exchange import Federation
from octfl.federation.step import Step
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.calibration import label_shift
from octfl.methods.label_check.client import FIT
from octfl.methods.label_check.local_fit import LocalFit
from octfl.methods.label_check.settings import CheckSettings
from octfl.models.volume_rule import first_calibration

_FEWEST_CASES = 20
"""With fewer at all sites together, the scores stand as the slices gave them."""
_SHARPNESS, _LEAST_SHARPNESS = 2.0, 1.0
"""The weights are drawn towards this multiple of the first ones, since a case is surer than its slices.

Without the least, wrong diagnoses blur the scores, and blurred scores then fail to show that the diagnoses are wrong.
"""
_SURE_FROM = 100
"""With fewer cases both shrink in proportion: the classifier may be poor, and if sure it would accuse clean sites."""
_LOG_PRECISION, _PRECISION = 2.0, 0.25
_LONGEST_LOG_STEP, _LONGEST_STEP = 0.5, 3.0


class CaseDerivatives(Record):
    """For each of the calibration's weights, the gradient of the site's loss and then its row of the Hessian."""

    rows: Annotated[Aggregate | None, Shape(lambda c: c + 2, lambda c: c + 3)] = None


class AllCaseDerivatives(Record):
    """The derivatives for each start."""

    starts: list[CaseDerivatives]


def case_derivatives(terms: np.ndarray, calibration: np.ndarray, diagnoses: np.ndarray) -> np.ndarray:
    """Shape (C + 2, C + 3). Of the cross entropy of K cases with those `terms`, (K, C, C + 2), and `diagnoses`."""
    shift = label_shift(diagnoses, np.ones(len(terms)), np.ones(diagnoses.shape[1]))
    p = softmax(terms @ calibration + shift, axis=1)
    flat, means = terms.reshape(p.size, -1), np.einsum("kc,kcw->kw", p, terms)
    return np.column_stack([(p - diagnoses).ravel() @ flat, (flat.T * p.ravel()) @ flat - means.T @ means])


def next_calibration(calibration: np.ndarray | None, total: CaseDerivatives, cases: float) -> np.ndarray | None:
    """The weights after one Newton step on the sum of the sites' derivatives, if those cover enough cases.

    `cases` is their number at all sites, of which a start's first steps count only its anchors'.
    """
    if not total.rows or total.rows.count < _FEWEST_CASES:
        return calibration
    rows = total.rows.values
    first = first_calibration(len(rows) - 2)
    weights = first if calibration is None else calibration
    usual, precision = first * min(cases / _SURE_FROM, 1), np.where(first, _LOG_PRECISION, _PRECISION)
    gradient = rows[:, 0] + precision * (weights - _SHARPNESS * usual)
    step = np.linalg.solve(rows[:, 1:] + np.diag(precision), gradient)
    weights = weights - step / max(1, np.abs(step[:2]).max() / _LONGEST_LOG_STEP, np.abs(step).max() / _LONGEST_STEP)
    weights[:2] = np.maximum(weights[:2], _LEAST_SHARPNESS * usual[:2])
    return weights


def _derivatives(site: Site[CheckSettings], classifier: m.Classifier) -> CaseDerivatives:
    fit: LocalFit = site.scratch[FIT]
    scans, start = fit.scans, fit.starts[classifier.start]
    rule = fit.cases.rule(np.log(classifier.shares()), classifier.case_calibration)
    used = [rows for rows in fit.cases.members if scans.shared[rows[0]] and scans.judged[rows[0]]]
    firsts = [rows[0] for rows in used]
    if rule is None or start.trust < 1 or patients_in(scans.groups[firsts]) < max(site.min_class_count, 1):
        return CaseDerivatives()
    probabilities = softmax(fit.score(classifier) @ classifier.matrix, axis=1)
    terms = np.stack([rule.terms(probabilities[rows]) for rows in used])
    found = case_derivatives(terms, np.array(rule.calibration), start.diagnoses[fit.cases.of_scan[firsts]])
    return CaseDerivatives(rows=scans.aggregate(found, np.isin(np.arange(len(probabilities)), firsts)))


@Step
def calibrate_cases(site: Site[CheckSettings], request: m.Classifiers) -> AllCaseDerivatives:
    """Report the derivatives of the loss of the cases of several slices."""
    return AllCaseDerivatives(starts=[_derivatives(site, classifier) for classifier in request.starts])


def case_notes(federation: Federation, settings: CheckSettings) -> list[str]:
    """Sentences for the report on how cases were judged, if any site has them."""
    if not federation._with_cases:
        return []
    note = f"At {', '.join(federation._with_cases)}, the check judged each volume or eye as one case."
    if (healthy := healthy_class(federation.classes, settings.healthy_class)) is None:
        return [
            f"{note} No class is known to mean no finding, so a case's slices were averaged, which can hide a small "
            "lesion. If there is such a class, set 'healthy_class'."
        ]
    if settings.healthy_class is None:
        return [
            f"{note} It took {federation.classes[healthy]} for the healthy class; 'healthy_class' can name another."
        ]
    return [note]
