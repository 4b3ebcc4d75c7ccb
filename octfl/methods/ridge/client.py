"""The site's steps that every ridge fit has."""

import math
from typing import Any

import numpy as np

from octfl.federation.client.site import Site
from octfl.federation.protocol.statistics import Aggregate, from_triangle
from octfl.federation.step import MaskedStep, Step, also_without_labels
from octfl.methods.ridge.messages import (
    Coefficients,
    Derivatives,
    Distances,
    FinishedFit,
    PatientCounts,
    PooledMoments,
    SecondMoments,
    Solution,
    Standardisation,
    opened,
)
from octfl.methods.ridge.regression import ridge_inverse
from octfl.methods.ridge.scans import patient_counts, patients_allowed
from octfl.methods.ridge.site_fit import SiteFit


def begin_fit(site: Site[Any], fit: SiteFit, allowed: np.ndarray) -> PatientCounts:
    """Make `fit` the site's working fit, and count the patients of its scans, whose labels allow those classes."""
    site.set_working(fit)
    return patient_counts(patients_allowed(allowed, fit.scans.groups), site.min_class_count)


@MaskedStep
def sum_products(site: Site[Any], request: Standardisation) -> SecondMoments:
    """Standardise the features, and report their second moments."""
    return site.working(SiteFit).standardise(request.mean, request.scale)


@MaskedStep
def leave_patients_out(site: Site[Any], request: PooledMoments) -> Distances:
    """Prepare the leave-one-patient-out scores, and report how far the scans lie from the others."""
    fit = site.working(SiteFit)
    fit.pool(from_triangle(opened(request.triangle)))
    return fit.distances(fit.scans.shared)


@MaskedStep
def calibrate_fit(site: Site[Any], request: Solution) -> Derivatives:
    """Report the derivatives of the calibration loss."""
    return site.working(SiteFit).kept_derivatives(request.sums(), request.matrix)


@also_without_labels
@Step
def solve_fit(site: Site[Any], request: FinishedFit) -> Coefficients:
    """Work out the coefficients for the coordinator, which can read neither of the totals that they follow from."""
    inverse = ridge_inverse(from_triangle(opened(*request.moments)), np.dtype(np.float64))
    coefficients = inverse @ request.solution.sums() @ request.solution.matrix
    return Coefficients(
        values=Aggregate(count=0, values=coefficients, patients=math.inf)
    )  # no scan of its own is in it


STEPS = (sum_products, leave_patients_out, calibrate_fit, solve_fit)
