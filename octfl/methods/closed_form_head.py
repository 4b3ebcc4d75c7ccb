"""A linear head in closed form, for fine-tuning to start from: ridge regression on the backbone's own features.

Like the label check, it is calibrated on scores that leave the patient out, and the coordinator uses only sums. Its
targets are those that training will use, so they follow each site's policy. Its logits assume even class shares.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from octfl.federation.client.gate import Aggregate, Shape
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.server.exchange import Federation
from octfl.federation.step import Step
from octfl.methods.label_check import calibration, ridge
from octfl.methods.label_check.local_fit import Scans
from octfl.methods.label_check.messages import ByClass, Derivatives
from octfl.methods.label_check.pooling import calibrated
from octfl.models.weights import Weights
from octfl.training.loop import training_features

_KEY = "closed-form head"
_NEWTON_STEPS = 6


class PowerSums(Record):
    """Σ w·z and Σ w·z² of the backbone's features, each followed by Σ w."""

    sums: Annotated[Aggregate | None, Shape(2, "head_inputs")] = None


class Scaling(Record):
    """x = (z − mean) / scale."""

    mean: np.ndarray
    scale: np.ndarray


class Shares(Record):
    """The site's share of Σ w·xxᵀ, and by class of Σ w·x rᵀ."""

    scatter: Annotated[Scatter | None, Shape("head_inputs")] = None
    sums: Annotated[ByClass, Shape("head_inputs")] = {}


class Totals(Record):
    """Σ w·xxᵀ, (D, D), and Σ w·x rᵀ, (D, C), over all sites."""

    moments: np.ndarray
    sums: np.ndarray


class Calibration(Record):
    """The calibration's M, (C, C)."""

    matrix: np.ndarray


@dataclass
class _Local:
    """What a site keeps between the steps. `values` are the features, then standardised, and at last the scores."""

    scans: Scans
    weights: np.ndarray
    targets: np.ndarray
    values: np.ndarray


@Step
def pass_backbone(site: Site[Any], request: Model) -> PowerSums:
    """Pass the labelled scans through the backbone, and report the sums that standardise their features."""
    numbers = site.labelled()
    scans = Scans(numbers, site.labels.current[numbers], site.groups[numbers], site.classes, site.min_class_count)
    targets = scans.reportable(site.labels.targets()[numbers].astype(np.float64))
    if not site.head_statistics or len(numbers) < 2 or not targets.any():
        return PowerSums()
    model, rng = site.model(request.weights), site.rng(_KEY)
    features = training_features(model, site.images, numbers, site.recipe(), site.compute, rng)
    local = site.scratch[_KEY] = _Local(scans, scans.weights * scans.shared, targets, features)
    return PowerSums(sums=Aggregate(count=scans.shared.sum(), values=ridge.power_sums(features, local.weights)))


@Step
def sum_head_shares(site: Site[Any], request: Scaling) -> Shares:
    """Standardise the features, and report as much of the regression's two sums as may leave."""
    local: _Local = site.scratch[_KEY]
    x = local.values = ridge.standardised(local.values, request.mean, request.scale)
    moments, scatter = local.scans.share_moments(x)
    assert scatter  # a site that shares no scan is not asked
    site.scratch["withheld moments"] = moments - scatter.matrix()
    return Shares(scatter=scatter, sums=local.scans.by_class((local.targets.T * local.weights) @ x, local.targets))


@Step
def score_head(site: Site[Any], request: Totals) -> Empty:
    """Score each scan as the regression would without its patient."""
    local: _Local = site.scratch[_KEY]
    moments = request.moments + site.scratch.pop("withheld moments")
    fit = ridge.LeavePatientOut(local.values, local.scans.groups, local.weights, moments)
    local.values = fit.scores(request.sums - fit.sums(local.targets), local.targets)
    return Empty()


@Step
def calibrate_head(site: Site[Any], request: Calibration) -> Derivatives:
    """Report the derivatives of the calibration's loss, with the logits adjusted as in training."""
    local: _Local = site.scratch[_KEY]
    shift = calibration.label_shift(local.targets, local.weights, np.ones(site.classes))
    terms = calibration.derivatives(local.values, request.matrix, shift, local.targets, local.weights)
    return local.scans.share_derivatives(*terms)


STEPS = (pass_backbone, sum_head_shares, score_head, calibrate_head)


def linear_head(coefficients: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> Weights:
    """The head that gives `standardised(z, mean, scale) @ coefficients` from the features z themselves."""
    weight = coefficients[:-1].T / scale
    bias = ridge.CONSTANT * coefficients[-1] - weight @ mean
    return {"weight": np.ascontiguousarray(weight, np.float32), "bias": bias.astype(np.float32)}


def with_random_columns(coefficients: np.ndarray, unreported: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give the classes that no site could report random coefficients, about the others' mean and of their size.

    The regression leaves theirs near zero, so no gradient would reach the backbone, and they would never be learnt.
    """
    fitted, result = coefficients[:, ~unreported], coefficients.copy()
    centre = fitted.mean(axis=1, keepdims=True)
    result[:, unreported] = centre
    result[:-1, unreported] += rng.normal(0, (fitted - centre)[:-1].std(), result[:-1, unreported].shape)
    return result


def _calibration(federation: Federation, sites: list[str]) -> np.ndarray:
    matrix = calibration.first_matrix(len(federation.classes))
    for _ in range(_NEWTON_STEPS):
        replies = federation.ask(calibrate_head, dict.fromkeys(sites, Calibration(matrix=matrix))).values()
        matrix = calibrated(matrix, replies)
    return matrix


def fit_head(federation: Federation, weights: Weights) -> Weights | None:
    """The head for the backbone of `weights`, or None if the sites report fewer than two classes."""
    passed = {s: r.sums.values for s, r in federation.ask_all(pass_backbone, Model(weights=weights)).items() if r.sums}
    if not passed:
        return None
    mean, scale = ridge.mean_and_scale(np.sum(list(passed.values()), axis=0))
    shares = federation.ask(sum_head_shares, dict.fromkeys(passed, Scaling(mean=mean, scale=scale)))
    sites, moments = [], np.zeros((len(mean) + 1,) * 2)
    sums = np.zeros((len(moments), len(federation.classes)))
    for site, share in shares.items():
        if share.scatter:
            sites.append(site)
            moments += share.scatter.matrix()
            for c, part in share.sums.items():
                sums[:, c] += part.values
    if np.count_nonzero(sums[-1]) < 2:
        return None
    federation.ask(score_head, dict.fromkeys(sites, Totals(moments=moments, sums=sums)))
    coefficients = ridge.ridge_inverse(moments, moments.dtype) @ sums @ _calibration(federation, sites)
    return linear_head(with_random_columns(coefficients, sums[-1] == 0, federation.rng(_KEY)), mean, scale)
