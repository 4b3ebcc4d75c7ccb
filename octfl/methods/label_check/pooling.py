"""The sums over the sites that a ridge classifier begins with, and asking just those sites for more."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, Census, WholeScatter
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.protocol.sums import Sealed
from octfl.federation.server.exchange import Federation
from octfl.federation.server.masking import Sum
from octfl.federation.step import ReplyT, RequestT, Step
from octfl.methods.label_check import client
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.calibration import newton_step
from octfl.methods.label_check.classes import enough_patients
from octfl.methods.label_check.ridge import mean_and_scale

ResultT = TypeVar("ResultT")


class _SiteLost(Exception):
    """A site whose scans are in the sums so far did not answer."""


def values(total: Aggregate | Scatter | WholeScatter | None) -> np.ndarray:
    """The array of a field of a total, in which none is absent."""
    assert total
    return total.values if isinstance(total, Aggregate) else total.matrix()


def by_class(total: m.ByClass) -> np.ndarray:
    """A total's sums, one row for each class."""
    return np.stack([part.values for part in total.values()])


def for_sites(total: m.ByClass | Sealed) -> np.ndarray | Sealed:
    """The total of a field that is `ForSites`, one column for each class, as a request carries it."""
    return total if isinstance(total, Sealed) else by_class(total).T


def calibrated(matrix: np.ndarray, total: m.Derivatives) -> np.ndarray:
    """The calibration's M after one Newton step on the sum of the sites' derivatives."""
    if not (total.gradient and total.gradient.count):
        return matrix
    return newton_step(matrix, values(total.gradient), values(total.hessian))


def census_of(holdings: Sum[m.Holdings]) -> Census | None:
    """Decide which small holdings of a class go into the sums. None if too few sites have scans to hide each other's.

    They must come to enough patients by themselves, since the check's starts let the larger holdings be subtracted.
    """
    total = holdings.total
    pooled = total.small >= max(site.least for site in holdings.each.values())
    patients = (total.alone + total.small * pooled).round().astype(int)
    adding = total.sites + (total.small_sites * pooled).max()  # at least so many sites add something
    return Census(patients=patients.tolist(), pooled=pooled.tolist()) if adding >= FEWEST_SITES else None


class SameSites:
    """Sums that must all cover the same sites.

    Attributes:
        sites: Those that answered the first.
        census: Under masks, what their patients come to.
    """

    def __init__(self, federation: Federation) -> None:
        self._federation, self.classes = federation, len(federation.classes)
        self.sites: list[str] = []
        self.census: Census | None = None

    def begin(
        self, model: Model, step: Step[Model, ReplyT], halves: tuple[Step[Model, m.Holdings], Step[Empty, ReplyT]]
    ) -> Sum[ReplyT]:
        """Take the first sum. Under masks `step` is done in two `halves`, so that the patients are counted first."""
        if not self._federation.masked:
            first = self._federation.sum(step, model)
            self.sites = list(first.each)
            return first
        holdings = self._federation.sum(halves[0], model)
        self.sites, self.census = list(holdings.each), census_of(holdings)
        return self.gather(halves[1], Empty())

    def _require_all(self) -> None:
        if self._federation.missing.keys() & set(self.sites):
            raise _SiteLost

    def gather(self, step: Step[RequestT, ReplyT], request: RequestT, items: int = 0) -> Sum[ReplyT]:
        """The sum of the sites' replies, each list in which has that many `items`, and what each sent in the clear."""
        summed = self._federation.sum(step, request, self.sites, items=items, census=self.census)
        self._require_all()
        return summed

    def sum(self, step: Step[RequestT, ReplyT], request: RequestT, items: int = 0) -> ReplyT:
        """Just the total of `gather`."""
        return self.gather(step, request, items).total

    def ask(self, step: Step[RequestT, ReplyT], request: RequestT) -> list[ReplyT]:
        """Every site's reply to a step that has nothing to sum, in the order of `sites`."""
        replies = self._federation.ask(step, dict.fromkeys(self.sites, request))
        self._require_all()
        return list(replies.values())


class Pool(SameSites):
    """The sites that passed their scans through the trunk, and their features' pooled moments.

    Attributes:
        recorded: Shape (C,). The number of patients with each label.
        standardisation: Of the features.
        moments: Σ w·xxᵀ.
        leverage: The histogram of the scans' leverage.
        separations: That of how far apart each site's classes lie.
    """

    def __init__(self, federation: Federation, trunk: Model) -> None:
        super().__init__(federation)
        self.trunk = trunk
        first = self.begin(trunk, client.embed_scans, (client.count_holdings, client.sum_powers)).total
        self.recorded, (mean, scale) = by_class(first.patients)[:, 0], mean_and_scale(values(first.sums))
        self.standardisation = m.Standardisation(mean=mean, scale=scale, common=enough_patients(self.recorded))
        self.moments = values(self.sum(client.sum_products, self.standardisation).scatter)
        histograms = self.sum(client.leave_patients_out, m.Pooled(moments=self.moments))
        self.leverage, self.separations = values(histograms.leverage), values(histograms.separation)


def until_none_is_lost(work: Callable[[], ResultT]) -> ResultT:
    """Do `work` on some `SameSites`, and begin again without a site that drops out.

    Under masks the same values may not be summed over other sites, so the first sum then stops the run instead.
    """
    while True:
        with suppress(_SiteLost):
            return work()


def over_pool(
    federation: Federation, trunk: Model, work: Callable[[Pool], ResultT], earlier: Pool | None = None
) -> ResultT:
    """Do `work` on the `earlier` pool, or on a new one, until no site is lost."""
    unused = [earlier] if earlier else []
    return until_none_is_lost(lambda: work(unused.pop() if unused else Pool(federation, trunk)))
