"""The scans of a site's fit, and the rule that no statistic leaves unless it covers enough patients."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.protocol.statistics import Aggregate, Census
from octfl.methods.ridge.messages import ByClass, PatientCounts
from octfl.methods.ridge.regression import patient_weights


def _effective_counts(targets: np.ndarray) -> np.ndarray:
    """Each class's effective number of rows, (C,): Kish's effective sample size, but at most the targets' sum."""
    total = targets.sum(axis=0)
    return np.minimum(total, total**2 / np.maximum((targets**2).sum(axis=0), 1e-300))


def renumbered(groups: np.ndarray) -> np.ndarray:
    """Number the patients of some scans from 0, without gaps."""
    return np.unique(groups, return_inverse=True)[1]


@dataclass
class FitScans:
    """The N scans that a site fits to.

    Attributes:
        numbers: Their places among all of the site's scans.
        groups: Each one's patient, numbered from 0.
        weights: Each one's weight in the fit.
        shared: Whether each one goes into the sums that leave the site. Every sum covers the same scans, since the
            difference of two sums over different scans would give those scans' features away.
        min_class_count: The fewest patients that a statistic may cover.
        census: Under masks, the patients of all sites together. The rule then holds for the total.
        is_slice: Whether each one is a slice of a case, if any are.
    """

    numbers: np.ndarray
    groups: np.ndarray
    weights: np.ndarray
    shared: np.ndarray
    min_class_count: int
    census: Census | None = None
    is_slice: np.ndarray | bool = False

    @staticmethod
    def labelled(site: Site[Any], numbers: np.ndarray, allowed: np.ndarray) -> "FitScans":
        """The site's scans of those `numbers`, whose labels allow the classes in `allowed`, (N, C)."""
        groups = renumbered(site.groups[numbers])
        shared = shared_scans(allowed, groups, site.min_class_count, site.census)
        cases = site.labels.cases[numbers]
        is_slice = np.bincount(cases)[cases] > 1
        return FitScans(numbers, groups, patient_weights(groups), shared, site.min_class_count, site.census, is_slice)

    @cached_property
    def units(self) -> np.ndarray:
        """What may not stand out in a difference of two sums: each patient's single scans together, and each slice."""
        return renumbered(np.where(self.is_slice, -1 - np.arange(len(self.groups)), self.groups))

    @property
    def shared_weights(self) -> np.ndarray:
        """The weights, with zeros for the scans that are not shared."""
        return self.weights * self.shared

    @cached_property
    def _by_patient(self) -> tuple[np.ndarray, np.ndarray]:
        """An order that puts each patient's scans together, and where each patient begins in it."""
        order = np.argsort(self.groups, kind="stable")
        return order, np.flatnonzero(np.diff(self.groups[order], prepend=-1))

    def _effective_patients(self, targets: np.ndarray) -> np.ndarray:
        """Each class's effective number of patients, (C,). A patient counts by their largest target in the class."""
        order, firsts = self._by_patient
        if len(firsts) < len(order):
            targets = np.maximum.reduceat(targets[order], firsts)
        return _effective_counts(targets)

    def _small_classes(self, targets: np.ndarray) -> np.ndarray:
        """Whether each class has some weight in `targets`, but too few patients to report on. Shape (C,)."""
        patients = np.array(self.census.patients) if self.census else self._effective_patients(targets)
        return targets.any(axis=0) & (patients < self.min_class_count - 1e-6)

    def reportable(self, targets: np.ndarray) -> np.ndarray:
        """The targets, (N, C), as they may go into a sum: zeros for scans that are not shared, and for small classes.

        A small class's weight moves to the other classes, so that it cannot be recovered as a remainder.
        """
        shared = self.shared[:, None]
        targets = targets * shared
        while (small := self._small_classes(targets)).any():
            floor = 1e-12 * targets.any(axis=0) * shared  # for a scan whose whole weight is in small classes
            targets = (targets + floor) * ~small
            targets /= np.maximum(targets.sum(axis=1, keepdims=True), 1e-300)
        return targets

    def aggregate(self, values: np.ndarray, over: np.ndarray | None = None) -> Aggregate:
        """Wrap a statistic of the shared scans, or of those in the mask `over`, for the gate."""
        if over is None:
            over = self.shared
        return Aggregate(count=over.sum(), values=values, patients=patients_in(self.groups[over]))

    def by_class(self, values: np.ndarray, reportable: np.ndarray) -> ByClass:
        """Wrap the rows of `values`, one for each class, for the gate. Classes without `reportable` weight go."""
        counts = _effective_counts(reportable).round(4)
        patients = self._effective_patients(reportable).round(4)
        present = np.flatnonzero(reportable.any(axis=0)).tolist()
        return {c: Aggregate(count=counts[c], values=values[c], patients=patients[c]) for c in present}

    def patients_by_class(self, reportable: np.ndarray) -> ByClass:
        """Count the patients in each class. One with scans of several classes counts for each in proportion."""
        return self.by_class((self.weights**2 @ reportable)[:, None], reportable)


def patients_allowed(allowed: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The number of patients who have a label that allows each class. Shape (C,)."""
    return np.array([patients_in(groups[column]) for column in allowed.T])


def shared_scans(allowed: np.ndarray, groups: np.ndarray, min_class_count: int, census: Census | None) -> np.ndarray:
    """Whether each labelled scan may go into sums: its class has enough patients here, or the census pools it."""
    enough = patients_allowed(allowed, groups) >= min_class_count
    if census:
        enough |= np.array(census.pooled)
    return allowed @ enough


def patient_counts(class_patients: np.ndarray, min_class_count: int) -> PatientCounts:
    """A site's part of a census, from its number of patients in each class."""
    large = class_patients * (class_patients >= min_class_count)
    small = class_patients - large
    has_large_class = bool(large.any())
    return PatientCounts(
        in_large_classes=large,
        in_small_classes=small,
        large_sites=has_large_class,
        small_sites=(small > 0) * (not has_large_class),
        min_class_count=min_class_count,
    )
