"""The coordinator's side of a ridge fit. It gets only sums over the sites, and cannot read A or B."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.statistics import SizedRequest
from octfl.federation.server.federation import Federation
from octfl.federation.step import MaskedStep
from octfl.methods.ridge import client
from octfl.methods.ridge.calibration import initial_matrix, newton_step
from octfl.methods.ridge.cohort import Cohort, census_of
from octfl.methods.ridge.messages import (
    ClassSums,
    Derivatives,
    Distances,
    FinishedFit,
    PatientCounts,
    Pooled,
    PooledMoments,
    PowerSums,
    Solution,
    Standardisation,
    array_of,
    rows_by_class,
    sealed,
)
from octfl.methods.ridge.regression import mean_and_scale

_MOST_NEWTON_STEPS = 6
_SETTLED_BELOW_STEP = 0.25


@dataclass(frozen=True)
class FeatureSource:
    """The two steps by which a user of the fit supplies its features and weights.

    Attributes:
        embed: Computes the features, and calls `begin_fit`. It is the slow step, and comes first so that a site which
            fails at it is left out before the list of a masked sum is fixed.
        weigh: Settles the scans and their weights, now that the census is known, and reports their `power_sums`.
        dimension: The name, among the settings' dimensions, of the number of features with the constant.
    """

    embed: MaskedStep[Any, PatientCounts]
    weigh: MaskedStep[SizedRequest, PowerSums]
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
        moments: The sealed triangles that add up to Σ w·xxᵀ.
        distances: How far the scans of all sites lie from each other.
    """

    cohort: Cohort
    encoder: Model
    standardisation: Standardisation
    moments: list[Pooled]
    distances: Distances

    @property
    def leverage(self) -> np.ndarray:
        """The histogram of the scans' leverage."""
        return array_of(self.distances.leverage)

    @staticmethod
    def begin(federation: Federation, source: FeatureSource, encoder: Model) -> "FederatedRidge":
        """Have the sites compute their features, and pool their moments."""
        counts = federation.sum(source.embed, encoder)
        cohort = Cohort(federation, list(counts.each), census_of(counts))

        powers = cohort.sum(source.weigh, SizedRequest(inputs=source.dimension)).total
        mean, scale = mean_and_scale(array_of(powers.sums))
        standardisation = Standardisation(inputs=source.dimension, mean=mean, scale=scale)

        moments = sealed(cohort.sum(client.sum_products, standardisation).total.scatter)
        distances = cohort.sum(client.leave_patients_out, PooledMoments(triangle=moments)).total
        return FederatedRidge(cohort, encoder, standardisation, [moments], distances)

    def solve(self, set_targets: MaskedStep[SizedRequest, ClassSums]) -> Solution | None:
        """Fit and calibrate the targets that a step gives to `SiteFit.set_targets`.

        Returns None if the sites report fewer than two classes.
        """
        total = self.cohort.sum(set_targets, SizedRequest(inputs=self.standardisation.inputs)).total
        reported = class_weights(total) > 0
        if reported.sum() < 2:
            return None
        return self.calibrate(
            Solution(parts=[sealed(total.sums)], reported=reported, matrix=initial_matrix(len(reported)))
        )

    def calibrate(self, solution: Solution) -> Solution:
        """Improve the calibration matrix of `solution` on the sites' left-out scores."""
        for _ in range(_MOST_NEWTON_STEPS):
            previous = solution.matrix
            total = self.cohort.sum(client.calibrate_fit, solution).total
            solution = solution.model_copy(update={"matrix": next_matrix(previous, total)})
            if np.abs(solution.matrix - previous).max() < _SETTLED_BELOW_STEP:
                break
        return solution

    def coefficients(self, solution: Solution) -> np.ndarray:
        """The map from standardised features to logits, (D, C)."""
        request = FinishedFit(inputs=self.standardisation.inputs, moments=self.moments, solution=solution)
        return self.cohort.ask_one(client.solve_fit, request).values.values


def class_weights(total: ClassSums) -> np.ndarray:
    """Each class's weight in the class sums of all sites. Shape (C,)."""
    return rows_by_class(total.weights)[:, 0]
