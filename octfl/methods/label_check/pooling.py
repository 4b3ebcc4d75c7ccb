"""The sums over the sites that a ridge classifier begins with, and asking just those sites for more."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import numpy as np

from octfl.federation.client.gate import Aggregate
from octfl.federation.evaluation import Model
from octfl.federation.server.exchange import Federation
from octfl.federation.step import ReplyT, RequestT, Step
from octfl.methods.label_check import client
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.calibration import newton_step
from octfl.methods.label_check.classes import enough_patients
from octfl.methods.label_check.ridge import mean_and_scale

ResultT = TypeVar("ResultT")


class _SiteLost(Exception):
    """A site whose scans are in the sums so far did not answer."""


def total(parts: Iterable[Aggregate | None], shape: tuple[int, ...]) -> np.ndarray:
    """The sum of those parts that their sites did not withhold."""
    return sum((part.values for part in parts if part), np.zeros(shape))


def calibrated(matrix: np.ndarray, replies: Iterable[m.Derivatives]) -> np.ndarray:
    """The calibration's M after one Newton step on the sites' derivatives."""
    parts = [(found.gradient.values, found.hessian.values) for found in replies if found.gradient and found.hessian]
    if not parts:
        return matrix
    gradient, hessian = (np.sum(terms, axis=0) for terms in zip(*parts, strict=True))
    return newton_step(matrix, gradient, hessian)


class Pool:
    """The sites that passed their scans through the trunk, and their features' pooled moments.

    Attributes:
        recorded: Shape (C,). The number of patients with each label.
        standardisation: Of the features.
        moments: Σ w·xxᵀ.
        leverage: The histogram of the scans' leverage.
        separations: That of how far apart each site's classes lie.
    """

    def __init__(self, federation: Federation, trunk: Model) -> None:
        self._federation, self.trunk, self.classes = federation, trunk, len(federation.classes)
        self.inputs = federation.settings.dimensions()["check_inputs"]
        first = federation.ask_all(client.embed_scans, trunk)
        self.sites, self.recorded = list(first), self.by_class((r.patients for r in first.values()), 1)[:, 0]
        mean, scale = mean_and_scale(total((reply.sums for reply in first.values()), (2, self.inputs)))
        self.standardisation = m.Standardisation(mean=mean, scale=scale, common=enough_patients(self.recorded))
        products = self.ask(client.sum_products, self.standardisation)
        self.moments = sum((p.scatter.matrix() for p in products if p.scatter), np.zeros((self.inputs,) * 2))
        histograms = self.ask(client.leave_patients_out, m.Pooled(moments=self.moments))
        self.leverage = total((h.leverage for h in histograms), (m.BINS,))
        self.separations = total((h.separation for h in histograms), (m.BINS,))

    def ask(self, step: Step[RequestT, ReplyT], request: RequestT, starts: int | None = None) -> list[ReplyT]:
        """Every site's reply, in the order of `sites`. It must hold that many `starts`, if they are given."""
        replies = self._federation.ask_all(step, request)
        for site, reply in replies.items():
            if starts is not None and len(getattr(reply, "starts", ())) != starts:
                self._federation.reject(site)
        if self._federation.missing.keys() & set(self.sites):
            raise _SiteLost
        return list(replies.values())

    def by_class(self, parts: Iterable[m.ByClass], *shape: int) -> np.ndarray:
        """The sums of the sites' parts, one row for each class."""
        sites = list(parts)
        return np.stack([total((site.get(c) for site in sites), shape) for c in range(self.classes)])


def over_pool(
    federation: Federation, trunk: Model, work: Callable[[Pool], ResultT], earlier: Pool | None = None
) -> ResultT:
    """Do `work` on the `earlier` pool, or on a new one.

    Every sum must cover the same sites, so when one drops out, the work begins again without it.
    """
    while True:
        with suppress(_SiteLost):
            pool, earlier = earlier or Pool(federation, trunk), None
            return work(pool)
