"""The site's step of `inventory`: its numbers of scans, eyes and patients, by class and by device."""

from typing import Annotated

import numpy as np

from octfl.audit.proposal import NO_LABEL
from octfl.data.devices import DEVICES, device_number
from octfl.data.records import Scan, numbered
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, CountTable, Shape
from octfl.federation.step import Step, also_without_labels
from octfl.methods.inventory.settings import InventorySettings

Counts = Annotated[Aggregate | None, Shape(3)]


class Holdings(Record):
    """What a site holds, with its held-back scans. Each row has the numbers of scans, eyes and patients.

    Eyes count only where a scan's eye is known. The gate withholds a row of too few patients.
    """

    total: Counts
    held_back: Counts
    unlabelled: Counts
    classes: Annotated[CountTable, Shape("classes", 3)]
    devices: Annotated[CountTable, Shape("devices", 3)]


class _Counter:
    """Counts any selection of a site's scans, given as a mask of shape (N,)."""

    def __init__(self, scans: list[Scan], patients: np.ndarray, min_class_count: int) -> None:
        self._patients = patients
        self._eyes = numbered([(patient, scan.eye) for patient, scan in zip(patients.tolist(), scans, strict=True)])
        self._eye_is_known = np.array([scan.eye is not None for scan in scans])
        self._min_class_count = min_class_count

    def row(self, chosen: np.ndarray) -> np.ndarray:
        eyes = len(np.unique(self._eyes[chosen & self._eye_is_known]))
        return np.array([chosen.sum(), eyes, patients_in(self._patients[chosen])])

    def aggregate(self, chosen: np.ndarray) -> Aggregate:
        row = self.row(chosen)
        scans, _, patients = row
        return Aggregate(count=scans, values=row, patients=patients)

    def rows(self, kinds: np.ndarray, count: int) -> np.ndarray:
        """Count the scans of each of `count` kinds, with zeros for those that are to be withheld.

        While the withheld kinds together have too few patients, the next smallest joins them, since the total would
        give their counts away (complementary suppression).
        """
        rows = np.array([self.row(kinds == kind) for kind in range(count)])
        withheld = rows[:, 2] < self._min_class_count
        while 0 < patients_in(self._patients[withheld[kinds]]) < self._min_class_count and not withheld.all():
            withheld[np.where(withheld, np.inf, rows[:, 2]).argmin()] = True
        return np.where(withheld[:, None], 0, rows)


def _table(rows: np.ndarray) -> CountTable:
    return CountTable(rows=rows, patients=rows[:, 2])


@also_without_labels
@Step
def count_holdings(site: Site[InventorySettings], request: Empty) -> Holdings:
    """Count the site's scans under their source labels, with people's decisions on top."""
    scans = [*site.scans, *site.held_back_scans]
    counter = _Counter(scans, np.concatenate([site.groups, site.held_back_groups]), site.min_class_count)
    labels = np.concatenate([site.labels.given, site.labels.held_back])
    unlabelled = (labels == NO_LABEL) & np.array([scan.label is None for scan in scans])
    # After the classes come the unlabelled scans, and then those that are excluded or whose label is not told.
    kinds = np.select([unlabelled, labels == NO_LABEL], [site.classes, site.classes + 1], labels)
    by_label = counter.rows(kinds, site.classes + 2)
    by_device = counter.rows(np.array([device_number(scan.device) for scan in scans]), len(DEVICES))
    return Holdings(
        total=counter.aggregate(np.ones(len(scans), dtype=bool)),
        held_back=counter.aggregate(np.arange(len(scans)) >= len(site.scans)),
        unlabelled=counter.aggregate(unlabelled) if by_label[site.classes].any() else None,
        classes=_table(by_label[: site.classes]),
        devices=_table(by_device),
    )
