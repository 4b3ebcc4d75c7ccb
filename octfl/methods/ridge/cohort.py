"""A series of sums that must all cover the same sites, and starting it again when one of them drops out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.protocol.statistics import Census
from octfl.federation.server.aggregation import Sum
from octfl.federation.server.federation import Federation
from octfl.federation.step import ReplyT, RequestT, Step, SummedStep
from octfl.methods.ridge.messages import PatientCounts

ResultT = TypeVar("ResultT")


class SiteDropped(Exception):
    """A site whose scans are in the sums so far did not answer."""


def census_of(counts: Sum[PatientCounts]) -> Census | None:
    """Decide which classes are pooled over the sites that hold few patients of them.

    Those sites must have enough patients between them, since the label check's starts let the larger sites' sums be
    subtracted. Returns None if too few sites have scans to hide each other's.
    """
    total = counts.total
    assert total.in_large_classes is not None
    assert total.in_small_classes is not None
    assert total.small_sites is not None
    pooled = total.in_small_classes >= max(site.min_class_count for site in counts.each.values())
    contributing_sites = total.large_sites + (total.small_sites * pooled).max()  # a lower bound
    if contributing_sites < FEWEST_SITES:
        return None
    patients = total.in_large_classes + total.in_small_classes * pooled
    return Census(patients=patients.round().astype(int).tolist(), pooled=pooled.tolist())


@dataclass(frozen=True)
class Cohort:
    """The sites of a fit. Each request goes to all of them, and raises `SiteDropped` unless all answer.

    Attributes:
        census: Under masks, their patients in each class.
    """

    federation: Federation
    sites: list[str]
    census: Census | None = None

    def _require_all(self) -> None:
        if self.federation.roster.missing.keys() & set(self.sites):
            raise SiteDropped

    def sum(self, step: SummedStep[RequestT, ReplyT], request: RequestT, items: int = 0) -> Sum[ReplyT]:
        """Add up the sites' replies. `items` is the length of each list in a reply."""
        summed = self.federation.sum(step, request, self.sites, items=items, census=self.census)
        self._require_all()
        return summed

    def ask(self, step: Step[RequestT, ReplyT], request: RequestT) -> dict[str, ReplyT]:
        """Have the sites run a step that has nothing to sum."""
        replies = self.federation.ask(step, dict.fromkeys(self.sites, request))
        self._require_all()
        return replies


def retry_without_dropped_sites(work: Callable[[], ResultT]) -> ResultT:
    """Call `work`, which forms a `Cohort`, again until no site drops out of it.

    Under masks the same values may not be summed over other sites, so a dropped site stops the run instead.
    """
    while True:
        with suppress(SiteDropped):
            return work()
