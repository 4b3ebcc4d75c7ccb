"""A site's side of a ridge fit. N scans, D features with the constant, C classes."""

from dataclasses import dataclass

import numpy as np

from octfl.federation.client.patients import patients_in
from octfl.federation.protocol.statistics import WholeScatter
from octfl.methods.ridge import calibration
from octfl.methods.ridge.differences import discreet, without_traces
from octfl.methods.ridge.histograms import histogram_of
from octfl.methods.ridge.messages import ByClass, ClassSums, Derivatives, Distances, PowerSums, SecondMoments
from octfl.methods.ridge.regression import (
    CONSTANT,
    LeavePatientOut,
    power_sums,
    ridge_inverse,
    second_moments,
    standardised,
)
from octfl.methods.ridge.scans import FitScans


@dataclass(frozen=True)
class SummedTargets:
    """Some targets, and the site's share of B under them.

    Attributes:
        targets: Shape (N, C). The targets of all the site's scans, which its own scores use.
        sent: Shape (D, C). The share of B that may leave, which covers only the reportable targets.
        by_class: That share, wrapped for the gate.
    """

    targets: np.ndarray
    sent: np.ndarray
    by_class: ByClass

    @property
    def class_weights(self) -> np.ndarray:
        """Each class's weight in that share. Shape (C,)."""
        return self.sent[-1] / CONSTANT

    def reply(self) -> ClassSums:
        """The share of B, with each class's weight, which the constant feature's sum gives."""
        weights = {
            c: part.model_copy(update={"values": part.values[-1:] / CONSTANT}) for c, part in self.by_class.items()
        }
        return ClassSums(sums=self.by_class, weights=weights)


@dataclass(frozen=True)
class CalibrationData:
    """What the calibration is fitted to at a site: targets, (N, C), weights, (N,), and biases, (C,) or (N, C).

    `bias_precision` is that of the biases' prior, if the site fits them too.
    """

    targets: np.ndarray
    weights: np.ndarray
    biases: np.ndarray
    bias_precision: float | None = None


class SiteFit:
    """A site's state in a ridge fit. It lives for one round, and never leaves.

    The stages are `power_sums`, `standardise` and `pool`, in that order. Any number of targets can then be summed and
    scored. A fit with a single set of targets can keep them here, with `set_targets`.

    Attributes:
        scans: The scans and their weights. They may be replaced until `power_sums`.
        x: Shape (N, D). The standardised features, from `standardise` on.
        other_moments: Shape (D, D). Σ w·xxᵀ of the other sites, from `pool` on.
        total_weight: Σ w of all sites' shared scans and this site's other ones, from `pool` on.
        regression: The leave-one-patient-out regression, from `pool` on.
        summed: The targets of `set_targets`.
        left_out_scores: Shape (N, C). The scores under those targets, once the pooled B has arrived.
    """

    x: np.ndarray
    other_moments: np.ndarray
    total_weight: float
    regression: LeavePatientOut
    summed: SummedTargets
    _sent_moments: np.ndarray
    _calibration_data: CalibrationData

    def __init__(self, scans: FitScans, features: np.ndarray) -> None:
        """`features` are raw, (N, D − 1)."""
        self.scans = scans
        self.left_out_scores: np.ndarray | None = None
        self._features = features
        self._sent_targets: list[np.ndarray] = []

    def power_sums(self) -> PowerSums:
        """The sums from which the features' mean and scale are pooled."""
        if not self.scans.shared.any():
            return PowerSums()
        return PowerSums(sums=self.scans.aggregate(power_sums(self._features, self.scans.shared_weights)))

    def standardise(self, mean: np.ndarray, scale: np.ndarray) -> SecondMoments:
        """Standardise the features, and return the shared scans' second moments."""
        scans = self.scans
        self.x = standardised(self._features, mean, scale)
        del self._features
        self._sent_moments = second_moments(self.x, scans.shared_weights)
        if not scans.shared.any():
            return SecondMoments()
        patients = patients_in(scans.groups[scans.shared])
        return SecondMoments(scatter=WholeScatter.of(self._sent_moments, scans.shared.sum(), patients))

    def pool(self, moments: np.ndarray) -> None:
        """Prepare the left-out scores from all sites' `moments`, to which the site adds its unshared scans."""
        scans = self.scans
        self.other_moments = moments - self._sent_moments
        del self._sent_moments
        if not scans.shared.all():
            moments = moments + second_moments(self.x, scans.weights * ~scans.shared)
        self.total_weight = moments[-1, -1] / CONSTANT**2
        self.regression = LeavePatientOut(self.x, scans.groups, scans.weights, moments)

    def shift(self) -> float:
        """The mean square by which the site's mean features differ from the other sites'. 0 if there are none."""
        other_sums = self.other_moments[-1] / CONSTANT
        other_weight = other_sums[-1] / CONSTANT
        if other_weight < 0.5:
            return 0
        own_mean = self.scans.weights.astype(self.x.dtype) @ self.x / self.scans.weights.sum()
        return float(np.mean((own_mean - other_sums / other_weight)[:-1] ** 2))

    def distances(self, over: np.ndarray) -> Distances:
        """How far the scans in the mask `over` lie from the others."""
        if not over.any():
            return Distances()
        features = self.x[:, :-1]
        mean_squares = np.einsum("nd,nd->n", features, features) / features.shape[1]
        return Distances(
            leverage=self.scans.aggregate(histogram_of(self.regression.leverage[over]), over),
            lengths=self.scans.aggregate(histogram_of(mean_squares[over]), over),
        )

    def sum_targets(self, targets: np.ndarray, scan_weights: np.ndarray | float = 1) -> SummedTargets:
        """Compute the site's share of B for `targets`, (N, C), times `scan_weights`, (N, 1).

        In the share that leaves, a scan keeps an earlier target if its change would stand out in the difference.
        """
        scans = self.scans
        reportable = scans.reportable(without_traces(targets))
        sizes = (scans.weights * np.sqrt(np.einsum("nd,nd->n", self.x, self.x)))[:, None]
        sent_targets = discreet(
            reportable * scan_weights, self._sent_targets, scans.units, scans.min_class_count, sizes
        )
        if not any(np.array_equal(sent_targets, earlier) for earlier in self._sent_targets[-1:]):
            self._sent_targets.append(sent_targets)
        sent = self.regression.sums(sent_targets)
        return SummedTargets(targets * scan_weights, sent, scans.by_class(sent.T, without_traces(sent_targets)))

    def scores(self, sums: np.ndarray, own: SummedTargets, class_scale: np.ndarray | float = 1) -> np.ndarray:
        """The scans' left-out scores, (N, C).

        Args:
            sums: B of all sites, which includes the share in `own`.
            class_scale: Shape (C,). Multiplies the columns of B.
        """
        return self.regression.scores((sums - own.sent) * class_scale, own.targets * class_scale)

    def scores_by_the_others(self, sums: np.ndarray, own: SummedTargets) -> np.ndarray:
        """The scans' scores, (N, C), under a fit to the other sites alone."""
        inverse = ridge_inverse(self.other_moments, self.x.dtype)
        return self.x @ (inverse @ (sums - own.sent).astype(self.x.dtype))

    def derivatives(self, scores: np.ndarray, matrix: np.ndarray, data: CalibrationData) -> Derivatives:
        """The derivatives of the shared scans' calibration loss at `matrix`."""
        if not self.scans.shared.any():
            return Derivatives()
        weights = data.weights * self.scans.shared
        gradient, hessian = calibration.derivatives(
            scores, matrix, data.biases, data.targets, weights, data.bias_precision
        )
        return Derivatives(gradient=self.scans.aggregate(gradient), hessian=self.scans.aggregate(hessian))

    def set_targets(self, targets: np.ndarray, calibration_data: CalibrationData) -> ClassSums:
        """Keep the fit's targets and what it is calibrated to, and return the site's share of B."""
        self.summed = self.sum_targets(targets)
        self.left_out_scores = None
        self._calibration_data = calibration_data
        return self.summed.reply()

    def kept_scores(self, sums: np.ndarray) -> np.ndarray:
        """The left-out scores under the kept targets. They are computed once, since B stays while M is fitted."""
        if self.left_out_scores is None:
            self.left_out_scores = self.scores(sums, self.summed)
        return self.left_out_scores

    def kept_derivatives(self, sums: np.ndarray, matrix: np.ndarray) -> Derivatives:
        """The calibration's derivatives under the kept targets."""
        return self.derivatives(self.kept_scores(sums), matrix, self._calibration_data)
