"""A linear head in closed form, for fine-tuning to start from: ridge regression on the backbone's own features.

Like the label check, it is calibrated on scores that leave the patient out, and the coordinator uses only sums. Its
targets are those that training will use, so they follow each site's policy. Its logits assume even class shares.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, Shape, WholeScatter
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.server.exchange import Federation
from octfl.federation.step import Step
from octfl.methods.label_check import calibration, ridge
from octfl.methods.label_check.messages import ByClass, Derivatives, Holdings
from octfl.methods.label_check.pooling import SameSites, by_class, calibrated, until_none_is_lost, values
from octfl.methods.label_check.scans import Scans
from octfl.methods.label_check.slices import training_targets
from octfl.models.weights import Weights
from octfl.training.loop import training_features

_KEY, _FEATURES = "closed-form head", "features for the head"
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

    scatter: Annotated[Scatter | WholeScatter | None, Shape("head_inputs")] = None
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


def _offered(site: Site[Any]) -> Scans:
    """The labelled scans, or none at a site that sends no statistics for a head."""
    numbers = site.labelled()
    numbers = numbers if site.head_statistics and len(numbers) > 1 else numbers[:0]
    return Scans.of(site, numbers, site.labels.current[numbers])


@Step
def count_head_patients(site: Site[Any], request: Model) -> Holdings:
    """Pass the labelled scans through the backbone, and count their patients."""
    scans = _offered(site)
    if len(scans.numbers):
        model, rng = site.model(request.weights), site.rng(_KEY)
        site.scratch[_FEATURES] = training_features(model, site.images, scans.numbers, site.recipe(), site.compute, rng)
    return scans.holdings()


@Step
def sum_head_powers(site: Site[Any], request: Empty) -> PowerSums:
    """Report the sums that standardise the features."""
    scans, features = _offered(site), site.scratch.pop(_FEATURES, None)
    targets, weights = (array[scans.numbers].astype(np.float64) for array in training_targets(site))
    targets, scans.weights = scans.reportable(targets), scans.weights * weights
    if not targets.any():
        return PowerSums()
    local = site.scratch[_KEY] = _Local(scans, scans.weights * scans.shared, targets, features)
    return PowerSums(sums=scans.aggregate(ridge.power_sums(features, local.weights)))


@Step
def pass_backbone(site: Site[Any], request: Model) -> PowerSums:
    """Do both in one exchange, in a run without masks, which takes no census."""
    count_head_patients.run(site, request)
    return sum_head_powers.run(site, Empty())


@Step
def sum_head_shares(site: Site[Any], request: Scaling) -> Shares:
    """Standardise the features, and report as much of the regression's two sums as may leave."""
    if _KEY not in site.scratch:
        return Shares()
    local: _Local = site.scratch[_KEY]
    x = local.values = ridge.standardised(local.values, request.mean, request.scale)
    moments, scatter = local.scans.share_moments(x)
    assert scatter  # a site that shares no scan keeps nothing under the key
    site.scratch["withheld moments"] = moments - scatter.matrix()
    return Shares(scatter=scatter, sums=local.scans.by_class((local.targets.T * local.weights) @ x, local.targets))


@Step
def score_head(site: Site[Any], request: Totals) -> Empty:
    """Score each scan as the regression would without its patient."""
    if _KEY not in site.scratch:
        return Empty()
    local: _Local = site.scratch[_KEY]
    moments = request.moments + site.scratch.pop("withheld moments")
    fit = ridge.LeavePatientOut(local.values, local.scans.groups, local.weights, moments)
    local.values = fit.scores(request.sums - fit.sums(local.targets), local.targets)
    return Empty()


@Step
def calibrate_head(site: Site[Any], request: Calibration) -> Derivatives:
    """Report the derivatives of the calibration's loss, with the logits adjusted as in training."""
    if _KEY not in site.scratch:
        return Derivatives()
    local: _Local = site.scratch[_KEY]
    shift = calibration.label_shift(local.targets, local.weights, np.ones(site.classes))
    terms = calibration.derivatives(local.values, request.matrix, shift, local.targets, local.weights)
    return local.scans.share_derivatives(*terms)


STEPS = (count_head_patients, sum_head_powers, pass_backbone, sum_head_shares, score_head, calibrate_head)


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


def _fit(federation: Federation, weights: Weights) -> Weights | None:
    pool = SameSites(federation)
    powers = pool.begin(Model(weights=weights), pass_backbone, (count_head_patients, sum_head_powers))
    if not values(powers.total.sums).any():
        return None
    if not federation.masked:  # an older site fails at the later steps if it had nothing to report
        pool.sites = [site for site, reply in powers.each.items() if reply.sums]
    mean, scale = ridge.mean_and_scale(values(powers.total.sums))
    shares = pool.sum(sum_head_shares, Scaling(mean=mean, scale=scale))
    moments, sums = values(shares.scatter), by_class(shares.sums).T
    if np.count_nonzero(sums[-1]) < 2:
        return None
    pool.ask(score_head, Totals(moments=moments, sums=sums))
    matrix = calibration.first_matrix(pool.classes)
    for _ in range(_NEWTON_STEPS):
        matrix = calibrated(matrix, pool.sum(calibrate_head, Calibration(matrix=matrix)))
    coefficients = ridge.ridge_inverse(moments, moments.dtype) @ sums @ matrix
    return linear_head(with_random_columns(coefficients, sums[-1] == 0, federation.rng(_KEY)), mean, scale)


def fit_head(federation: Federation, weights: Weights) -> Weights | None:
    """The head for the backbone of `weights`, or None if the sites report fewer than two classes."""
    return until_none_is_lost(lambda: _fit(federation, weights))
