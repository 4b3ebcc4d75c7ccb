"""Which of a site's scans go into the ridge's sums, and those sums in the form in which they may leave."""

from functools import cached_property
from typing import Any

import numpy as np

from octfl.federation.client.patients import patients_by_class, patients_in
from octfl.federation.client.site import Site
from octfl.federation.privacy.gate import Aggregate, Census, WholeScatter
from octfl.federation.protocol.scatter import Scatter
from octfl.methods.common.vectors import one_hot
from octfl.methods.label_check.messages import ByClass, Derivatives, Holdings
from octfl.methods.label_check.ridge import eigenpairs, patient_weights, second_moments


def _effective_counts(targets: np.ndarray) -> np.ndarray:
    """Shape (C,). No more than the weights' sum, nor than the number of equal weights that would be as diffuse."""
    mass = targets.sum(axis=0)
    return np.minimum(mass, mass**2 / np.maximum((targets**2).sum(axis=0), 1e-300))


class Scans:
    """A site's N labelled scans, without those that a person excluded.

    Attributes:
        numbers: Their places among all of the site's scans.
        class_patients: Shape (C,). The number of patients with each label.
        alone: Those of a class with enough patients for the site to report on it by itself.
        shared: Those that go into sums: always the same ones. Were some scans in one sum and not in another,
            subtracting the two would give their features away. Under masks they include those of a small class, if
            the sites that hold too few of it hold enough together.
        judged: Those whose label enough patients have, at all sites, to say what it looks like.
    """

    def __init__(
        self,
        numbers: np.ndarray,
        labels: np.ndarray,
        groups: np.ndarray,
        classes: int,
        least: int,
        census: Census | None = None,
    ) -> None:
        self.numbers, self.labels, self.least, self._census = numbers, labels, least, census
        self.groups = np.unique(groups, return_inverse=True)[1]
        self.one_hot = one_hot(labels, classes)
        self.weights = patient_weights(self.groups)
        self.class_patients = patients_by_class(labels, self.groups, classes)
        self.alone = (self.class_patients >= least)[labels]
        self.shared = self.alone | np.array(census.pooled)[labels] if census else self.alone
        self.judged = np.ones(len(labels), dtype=bool)

    @staticmethod
    def of(site: Site[Any], numbers: np.ndarray, labels: np.ndarray) -> "Scans":
        """Some of a site's scans, with a label for each, under the rules of the step that is being done."""
        return Scans(numbers, labels, site.groups[numbers], site.classes, site.min_class_count, site.census)

    @cached_property
    def _by_patient(self) -> tuple[np.ndarray, np.ndarray]:
        """An order that puts each patient's scans together, and where each patient begins in it."""
        order = np.argsort(self.groups, kind="stable")
        return order, np.flatnonzero(np.diff(self.groups[order], prepend=-1))

    def _effective_patients(self, targets: np.ndarray) -> np.ndarray:
        """Shape (C,). In each class, a patient counts as much as their scan that has most weight in it."""
        order, firsts = self._by_patient
        return _effective_counts(np.maximum.reduceat(targets[order], firsts) if len(firsts) < len(order) else targets)

    def holdings(self) -> Holdings:
        """The site's part of a census."""
        alone = self.class_patients * (self.class_patients >= self.least)
        small, reports = self.class_patients - alone, bool(alone.any())
        return Holdings(
            alone=alone, small=small, sites=reports, small_sites=(small > 0) * (not reports), least=self.least
        )

    def _too_few(self, targets: np.ndarray) -> np.ndarray:
        patients = np.array(self._census.patients) if self._census else self._effective_patients(targets)
        return targets.any(axis=0) & (patients < self.least - 1e-6)

    def reportable(self, targets: np.ndarray) -> np.ndarray:
        """Shape (N, C). The class weights of the shared scans.

        The weight of a class too small to report moves to the others, so that it cannot be had as a remainder.
        """
        targets = targets * self.shared[:, None]
        while (few := self._too_few(targets)).any():
            targets = (targets + 1e-12 * targets.any(axis=0) * self.shared[:, None]) * ~few
            targets /= np.maximum(targets.sum(axis=1, keepdims=True), 1e-300)
        return targets

    def aggregate(self, values: np.ndarray, over: np.ndarray | None = None) -> Aggregate:
        """A sum over the shared scans, or over those of a mask."""
        over = self.shared if over is None else over
        return Aggregate(count=over.sum(), values=values, patients=patients_in(self.groups[over]))

    def by_class(self, values: np.ndarray, reportable: np.ndarray) -> ByClass:
        """The rows of `values`, one for each class, for the classes that have weight in `reportable`."""
        counts, patients = _effective_counts(reportable).round(4), self._effective_patients(reportable).round(4)
        held = np.flatnonzero(reportable.any(axis=0)).tolist()
        return {c: Aggregate(count=counts[c], values=values[c], patients=patients[c]) for c in held}

    def share_moments(self, x: np.ndarray) -> tuple[np.ndarray, Scatter | WholeScatter | None]:
        """The shared scans' Σ w·xxᵀ, and as much of it as may leave."""
        weights, count = self.weights * self.shared, int(self.shared.sum())
        moments = second_moments(x, weights)
        if not count:
            return moments, None
        if self._census:
            return moments, WholeScatter.of(moments, count)
        patients = patients_in(self.groups[self.shared])
        return moments, Scatter.cut(*eigenpairs(x, weights, moments), np.diag(moments), count, patients, len(moments))

    def share_derivatives(self, gradient: np.ndarray, hessian: np.ndarray) -> Derivatives:
        """The calibration's derivatives over the shared scans, as a reply."""
        return Derivatives(gradient=self.aggregate(gradient), hessian=self.aggregate(hessian))

    def patients(self, reportable: np.ndarray) -> ByClass:
        """The number of patients in each class. One with scans of several counts for each in proportion."""
        return self.by_class((self.weights**2 @ reportable)[:, None], reportable)
