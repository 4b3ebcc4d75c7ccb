"""Federations that are put together site by site, each from a source of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.support.features import scans_of
from octfl.data.cases import patient_groups
from octfl.data.records import Scan
from octfl.experiments.split.noise import Noise, Transitions, allowed_mistakes, at_random
from octfl.experiments.split.truth import write_truth
from octfl.storage.files import save_csv


@cache
def _patients(source: Path) -> list[list[Scan]]:
    """A folder's scans, by patient. Patients who share a picture count as one."""
    scans = scans_of(source)
    groups = patient_groups(scans)
    return [[scans[i] for i in np.flatnonzero(groups == group)] for group in np.unique(groups)]


def _as_fellow_eyes(patients: list[str], labels: list[str]) -> list[str]:
    """Merge each patient of DME with a healthy one, as if those were the two eyes of one person."""
    ill, healthy = (
        dict.fromkeys(patient for patient, label in zip(patients, labels, strict=True) if label == name)
        for name in ("DME", "NORMAL")
    )
    merged = dict(zip(healthy, ill, strict=False))
    return [merged.get(patient, patient) for patient in patients]


@dataclass
class Hospitals:
    """A federation in the making. No patient is at two of its sites.

    Attributes:
        class_of: The class of each source label that is used.
    """

    folder: Path
    class_of: Mapping[str, str]
    rng: np.random.Generator
    _used: set[str | None] = field(default_factory=set)
    _truth: list[tuple[str, str, int, str]] = field(default_factory=list)

    def _draw(self, source: Path, size: int, without: str | None) -> list[Scan]:
        patients = _patients(source)
        drawn: list[Scan] = []
        for number in self.rng.permutation(len(patients)):
            scans = [scan for scan in patients[number] if scan.label in self.class_of and scan.label != without]
            ids = {scan.patient for scan in scans}
            if self._used.isdisjoint(ids) and len(drawn) + len(scans) <= size:
                drawn += scans
                self._used |= ids
        return drawn

    def add(
        self,
        name: str,
        source: Path,
        size: int,
        *,
        rate: float = 0,
        noise: Noise = "symmetric",
        transitions: Transitions | None = None,
        without: str | None = None,
        fellow_eyes: bool = False,
        recorded_as: Mapping[str, str] | None = None,
    ) -> None:
        """Make a site of whole patients, with up to `size` scans.

        Args:
            rate: The share of each class that gets one of the mistakes which `noise` and `transitions` allow.
            without: A source label that the site does not hold.
            recorded_as: The site's own words for some classes.
        """
        scans = self._draw(source, size, without)
        classes = sorted(set(self.class_of.values()))
        true = np.array([classes.index(self.class_of[scan.label or ""]) for scan in scans])
        labels = [classes[c] for c in at_random(true, allowed_mistakes(noise, classes, transitions), rate, self.rng)]
        patients = [scan.patient or scan.file for scan in scans]
        if fellow_eyes:
            patients = _as_fellow_eyes(patients, labels)
        site = self.folder / name
        site.mkdir(parents=True)
        files = [Path(scan.file).name for scan in scans]
        for scan, file in zip(scans, files, strict=True):
            (site / file).symlink_to((source / scan.file).absolute())
        words = [(recorded_as or {}).get(label, label) for label in labels]
        save_csv(site / "labels.csv", [("file", "label", "patient"), *zip(files, words, patients, strict=True)])
        if name != "test":
            self._truth += [
                (name, file, scan.frame, classes[c]) for file, scan, c in zip(files, scans, true, strict=True)
            ]
            write_truth(self.folder, self._truth)
