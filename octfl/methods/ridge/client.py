"""The site's steps that every ridge fit has."""

from typing import Any

import numpy as np

from octfl.federation.client.patients import patients_by_class
from octfl.federation.client.site import Site
from octfl.federation.step import SummedStep
from octfl.methods.ridge.messages import (
    Derivatives,
    Leverage,
    PatientCounts,
    PooledMoments,
    SecondMoments,
    Solution,
    Standardisation,
)
from octfl.methods.ridge.scans import patient_counts
from octfl.methods.ridge.site_fit import SiteFit


def begin_fit(site: Site[Any], fit: SiteFit, labels: np.ndarray) -> PatientCounts:
    """Make `fit` the site's working fit, and count the patients of its scans, which have those `labels`."""
    site.set_working(fit)
    if not site.summed_with:  # the counts of small classes may leave only under masks
        return PatientCounts()
    return patient_counts(patients_by_class(labels, fit.scans.groups, site.classes), site.min_class_count)


@SummedStep
def sum_products(site: Site[Any], request: Standardisation) -> SecondMoments:
    """Standardise the features, and report their second moments."""
    return site.working(SiteFit).standardise(request.mean, request.scale)


@SummedStep
def leave_patients_out(site: Site[Any], request: PooledMoments) -> Leverage:
    """Prepare the leave-one-patient-out scores, and report the histogram of the scans' leverage."""
    fit = site.working(SiteFit)
    fit.pool(request.moments)
    if not fit.scans.shared.any():
        return Leverage()
    return Leverage(histogram=fit.scans.aggregate(fit.leverage_histogram()))


@SummedStep
def calibrate_fit(site: Site[Any], request: Solution) -> Derivatives:
    """Report the derivatives of the calibration loss."""
    return site.working(SiteFit).kept_derivatives(request.sums, request.matrix)


STEPS = (sum_products, leave_patients_out, calibrate_fit)
