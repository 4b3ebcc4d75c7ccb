"""A series of sums that must all cover the same sites."""

from dataclasses import dataclass

from octfl.federation.privacy.masks import FEWEST_TO_HIDE_FROM_SITES
from octfl.federation.protocol.statistics import Census
from octfl.federation.server.aggregation import Sum
from octfl.federation.server.federation import Federation
from octfl.federation.server.roster import SitesMissing
from octfl.federation.step import MaskedStep, ReplyT, RequestT, Step
from octfl.methods.ridge.messages import PatientCounts


def census_of(counts: Sum[PatientCounts]) -> Census | None:
    """Decide which classes are pooled over the sites that hold few patients of them.

    Those sites must have enough patients between them. Returns None if too few sites have scans to hide each other's,
    and each site then applies its `min_class_count` to its own sums.
    """
    total = counts.total
    pooled = total.in_small_classes >= max(site.min_class_count for site in counts.each.values())
    contributing_sites = total.large_sites + (total.small_sites * pooled).max()  # a lower bound
    if contributing_sites < FEWEST_TO_HIDE_FROM_SITES:
        return None
    patients = total.in_large_classes + total.in_small_classes * pooled
    return Census(patients=patients.round().astype(int).tolist(), pooled=pooled.tolist())


@dataclass(frozen=True)
class Cohort:
    """The sites of a fit, and their patients in each class.

    The same values may not be summed over other sites, so a site that drops out stops the run until it is resumed.
    """

    federation: Federation
    sites: list[str]
    census: Census | None = None

    def sum(self, step: MaskedStep[RequestT, ReplyT], request: RequestT, items: int = 0) -> Sum[ReplyT]:
        """Add up the sites' replies. `items` is the length of each list in a reply."""
        return self.federation.sum(step, request, self.sites, items=items, census=self.census)

    def ask(self, step: Step[RequestT, ReplyT], request: RequestT) -> dict[str, ReplyT]:
        """Have the sites run a step that has nothing to sum."""
        return self.federation.ask(step, dict.fromkeys(self.sites, request))

    def ask_one(self, step: Step[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Have one site run a step that all would answer alike. If it fails, the next is asked."""
        for site in self.sites:
            replies = self.federation.ask(step, {site: request})
            if replies:
                return replies[site]
        raise SitesMissing(f"No site could finish the fit. {self.federation.roster.describe_missing()}")
