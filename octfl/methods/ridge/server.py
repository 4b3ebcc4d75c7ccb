"""The coordinator's side of a ridge fit. It uses only sums over the sites."""

from dataclasses import dataclass

import numpy as np

from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.statistics import SizedRequest
from octfl.federation.server.federation import Federation
from octfl.federation.step import SummedStep
from octfl.methods.ridge import client
from octfl.methods.ridge.calibration import initial_matrix, newton_step
from octfl.methods.ridge.cohort import Cohort, census_of
from octfl.methods.ridge.messages import (
    ClassSums,
    Derivatives,
    PatientCounts,
    PooledMoments,
    PowerSums,
    Solution,
    Standardisation,
    array_of,
    rows_by_class,
)
from octfl.methods.ridge.regression import mean_and_scale

_NEWTON_STEPS = 6


@dataclass(frozen=True)
class FeatureSource:
    """The two steps by which a user of the fit supplies its features and weights.

    Attributes:
        embed: Computes the features, and calls `begin_fit`. It is the slow step, and comes first so that a site which
            fails at it is left out before the list of a masked sum is fixed.
        weigh: Settles the scans and their weights, now that the census is known, and reports their `power_sums`.
        dimension: The name, among the settings' dimensions, of the number of features with the constant.
    """

    embed: SummedStep[Model, PatientCounts]
    weigh: SummedStep[SizedRequest, PowerSums]
    dimension: str


def next_matrix(matrix: np.ndarray, total: Derivatives) -> np.ndarray:
    """The calibration matrix after one Newton step on the total of the sites' derivatives."""
    if not (total.gradient and total.gradient.count):
        return matrix
    return newton_step(matrix, array_of(total.gradient), array_of(total.hessian))


@dataclass(frozen=True)
class FederatedRidge:
    """A fit whose second moments are pooled, and which is ready for targets.

    Attributes:
        cohort: The sites in the fit.
        encoder: The weights of the network that gave the features.
        standardisation: The features' mean and scale.
        moments: Shape (D, D). Σ w·xxᵀ.
        leverage: The histogram of the scans' leverage.
    """

    cohort: Cohort
    encoder: Model
    standardisation: Standardisation
    moments: np.ndarray
    leverage: np.ndarray

    @staticmethod
    def begin(federation: Federation, source: FeatureSource, encoder: Model) -> "FederatedRidge":
        """Have the sites compute their features, and pool their moments. Raises `SiteDropped`."""
        counts = federation.sum(source.embed, encoder)
        cohort = Cohort(federation, list(counts.each), census_of(counts) if federation.masked else None)

        powers = cohort.sum(source.weigh, SizedRequest(inputs=source.dimension)).total
        mean, scale = mean_and_scale(array_of(powers.sums))
        standardisation = Standardisation(inputs=source.dimension, mean=mean, scale=scale)

        moments = array_of(cohort.sum(client.sum_products, standardisation).total.scatter)
        leverage = array_of(cohort.sum(client.leave_patients_out, PooledMoments(moments=moments)).total.histogram)
        return FederatedRidge(cohort, encoder, standardisation, moments, leverage)

    def solve(self, set_targets: SummedStep[SizedRequest, ClassSums]) -> Solution | None:
        """Fit and calibrate the targets that a step gives to `SiteFit.set_targets`.

        Returns None if the sites report fewer than two classes.
        """
        total = self.cohort.sum(set_targets, SizedRequest(inputs=self.standardisation.inputs)).total
        sums = rows_by_class(total.sums).T
        if np.count_nonzero(reported_classes(sums)) < 2:
            return None
        return self.calibrate(Solution(sums=sums, matrix=initial_matrix(sums.shape[1])))

    def calibrate(self, solution: Solution) -> Solution:
        """Improve the calibration matrix of `solution` on the sites' left-out scores."""
        for _ in range(_NEWTON_STEPS):
            total = self.cohort.sum(client.calibrate_fit, solution).total
            solution = Solution(sums=solution.sums, matrix=next_matrix(solution.matrix, total))
        return solution


def reported_classes(sums: np.ndarray) -> np.ndarray:
    """Whether each class has any weight in the class sums B, by the constant feature's row. Shape (C,)."""
    return sums[-1] > 0
