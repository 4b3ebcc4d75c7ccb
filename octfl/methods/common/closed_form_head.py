"""A linear head in closed form, for fine-tuning to start from: a ridge fit on the backbone's own features.

Its targets are those that training will use, so they follow each site's policy. Its logits assume equal class shares.
"""

from dataclasses import replace

import numpy as np

from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.statistics import SizedRequest
from octfl.federation.server.federation import Federation
from octfl.federation.step import MaskedStep
from octfl.methods.common.settings import HeadFirstSettings
from octfl.methods.label_check.slices import training_targets
from octfl.methods.ridge.calibration import label_shift
from octfl.methods.ridge.client import begin_fit
from octfl.methods.ridge.messages import ClassSums, PatientCounts, PowerSums
from octfl.methods.ridge.regression import CONSTANT
from octfl.methods.ridge.scans import FitScans
from octfl.methods.ridge.server import FeatureSource, FederatedRidge
from octfl.methods.ridge.site_fit import CalibrationData, SiteFit
from octfl.models.weights import Weights
from octfl.training.loop import training_features

_RANDOM_STREAM = "closed-form head"


def _offered_scans(site: Site[HeadFirstSettings]) -> FitScans:
    """The labelled scans, or none at a site that sends no statistics for a head."""
    numbers = np.flatnonzero(site.labels.allowed_now.any(axis=1))
    if not site.head_statistics or len(numbers) < 2:
        numbers = numbers[:0]
    return FitScans.labelled(site, numbers, site.labels.allowed_now[numbers])


def _reportable_targets(site: Site[HeadFirstSettings], scans: FitScans) -> np.ndarray:
    targets, _ = training_targets(site)
    return scans.reportable(targets[scans.numbers].astype(np.float64))


@MaskedStep
def embed_for_head(site: Site[HeadFirstSettings], request: Model) -> PatientCounts:
    """Pass the labelled scans through the backbone, and count their patients."""
    scans = _offered_scans(site)
    features = np.zeros((0, site.settings.dimensions()["features"]), np.float32)
    if len(scans.numbers):
        model = site.model(request.weights)
        rng = site.rng(_RANDOM_STREAM)
        features = training_features(model, site.images, scans.numbers, site.recipe(), site.compute, rng)
    return begin_fit(site, SiteFit(scans, features), site.labels.allowed_now[scans.numbers])


@MaskedStep
def sum_head_powers(site: Site[HeadFirstSettings], request: SizedRequest) -> PowerSums:
    """Weigh the scans as training will, and report the sums that standardise the features.

    Only scans whose targets may be reported have any weight.
    """
    scans = _offered_scans(site)
    shared = scans.shared & _reportable_targets(site, scans).any()
    _, training_weights = training_targets(site)
    fit = site.working(SiteFit)
    fit.scans = replace(scans, shared=shared, weights=scans.weights * training_weights[scans.numbers] * shared)
    return fit.power_sums()


@MaskedStep
def sum_head_targets(site: Site[HeadFirstSettings], request: SizedRequest) -> ClassSums:
    """Report the class sums. The calibration adjusts the logits by the site's class shares, as training does."""
    fit = site.working(SiteFit)
    targets = _reportable_targets(site, fit.scans)
    biases = label_shift(targets, fit.scans.weights, np.ones(site.classes))
    return fit.set_targets(targets, CalibrationData(targets, fit.scans.weights, biases))


STEPS = (embed_for_head, sum_head_powers, sum_head_targets)
_BACKBONE_FEATURES = FeatureSource(embed_for_head, sum_head_powers, "head_inputs")


def linear_head(coefficients: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> Weights:
    """The head that gives `standardised(z, mean, scale) @ coefficients` from the raw features z."""
    weight = coefficients[:-1].T / scale
    bias = CONSTANT * coefficients[-1] - weight @ mean
    return {"weight": np.ascontiguousarray(weight, np.float32), "bias": bias.astype(np.float32)}


def with_random_columns(coefficients: np.ndarray, unreported: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Give the classes that no site could report random coefficients, with the mean and spread of the others'.

    The regression leaves theirs near zero, so no gradient would reach the backbone, and they would never be learnt.
    """
    fitted = coefficients[:, ~unreported]
    centre = fitted.mean(axis=1, keepdims=True)
    spread = (fitted - centre)[:-1].std()
    result = coefficients.copy()
    result[:, unreported] = centre
    result[:-1, unreported] += rng.normal(0, spread, result[:-1, unreported].shape)
    return result


def fit_head(federation: Federation, weights: Weights) -> Weights | None:
    """The head for the backbone of `weights`, or None if the sites report fewer than two classes."""
    ridge = FederatedRidge.begin(federation, _BACKBONE_FEATURES, Model(weights=weights))
    solution = ridge.solve(sum_head_targets)
    if solution is None:
        return None
    coefficients = with_random_columns(ridge.coefficients(solution), ~solution.reported, federation.rng(_RANDOM_STREAM))
    return linear_head(coefficients, ridge.standardisation.mean, ridge.standardisation.scale)
