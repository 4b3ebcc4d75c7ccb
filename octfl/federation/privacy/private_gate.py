"""The gate of a private run. It lets through only sums that it has noised itself, each of them once.

A private step returns an exact sum, which adding or removing one patient moves by a length of at most 1. A sum with the
share s of the budget gets noise of σ/√s, and the shares add up to at most 1, so the run is one Gaussian mechanism.
"""

import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from octfl.audit.store import LabelStore
from octfl.federation.client.site import Site
from octfl.federation.privacy.accounting import sigma_for
from octfl.federation.privacy.gate import Undeclared
from octfl.federation.privacy.masks import FEWEST_TO_HIDE_FROM_SITES
from octfl.federation.privacy.noise import noised
from octfl.federation.protocol.messages import AuditStatus, Refusal
from octfl.federation.protocol.records import Empty, Record, read_record, write_record
from octfl.federation.protocol.statistics import Aggregate
from octfl.federation.settings import OPERATIONAL, RunSettings
from octfl.federation.step import ReplyT, RequestT, Step, SummedStep
from octfl.storage.files import read_mapping, write_json
from octfl.storage.validation import validated
from octfl.storage.versions import Version


class NoisedRequest(Record):
    """A request for a noised sum. `number` counts the sums of one step, from 0."""

    number: int = 0


class Noised(Record):
    """The reply to a `NoisedRequest`. A subclass declares the shape of `sum`, whose count is always 0."""

    sum: Aggregate


def _only_in_private(site: Site[Any], request: Record) -> NoReturn:
    raise Undeclared("A private step was asked in a run without 'epsilon'.")


class PrivateStep(SummedStep[RequestT, ReplyT]):
    """A step that runs only behind a `PrivateGate`. Each of its `times` sums spends `share` of the budget."""

    def __init__(self, exact: Callable[[Site[Any], RequestT], ReplyT], share: float, times: int) -> None:
        super().__init__(exact)
        self.exact = exact
        self.run = _only_in_private
        self.share = share
        self.times = times


def private_step(
    share: float = 0, times: int = 1
) -> Callable[[Callable[[Site[Any], RequestT], ReplyT]], PrivateStep[RequestT, ReplyT]]:
    """Make a function a `PrivateStep`. One that spends nothing replies with `Empty`."""
    return lambda exact: PrivateStep(exact, share, times)


def noise_sharers(settings: RunSettings, sites: int, *, masked: bool) -> int:
    """The number of sites whose parts make up the whole noise: under masks, the fewest that a sum may have.

    Two sites each add all of it, since either could subtract its own part.
    """
    if masked and sites >= FEWEST_TO_HIDE_FROM_SITES:
        return max(settings.quorum(sites), FEWEST_TO_HIDE_FROM_SITES)
    return 1


def hash_alone(labels: LabelStore, *, closed: bool) -> AuditStatus:
    """The head of a private run's log: the entry that began the round or closed the run, and no count.

    Whether the latest entry has changed between two replies would tell whether any label was doubted.
    """
    counts = dict.fromkeys(AuditStatus.model_fields)
    return AuditStatus.model_validate(counts | {"hash": (labels.head if closed else labels.round_start).hash})


class _Stored(Record):
    """A noised sum, and the number of sites whose noise it needs beside it, this one's included."""

    values: np.ndarray
    sharers: int


def _fixed_settings(settings: RunSettings) -> dict[str, Any]:
    """The settings that a private run cannot change. They include `min_sites`, by which its noise is sized."""
    return settings.model_dump(mode="json", exclude=OPERATIONAL - {"min_sites"})


class PrivateGate:
    """One site's gate for one private run. Its files are in `STATE/runs/RUN/private/`.

    Attributes:
        id: Names the stored replies in the log. Were they deleted, the run would get another, and be charged again.
        sigma: The noise of the run as a whole.
    """

    def __init__(self, state: Path, run: str, settings: RunSettings, steps: Iterable[Step[Any, Any]]) -> None:
        if sum(step.share * step.times for step in steps if isinstance(step, PrivateStep)) > 1 + 1e-12:
            raise Undeclared("The method's noised sums spend more than the whole budget.")
        assert settings.privacy_budget
        self.sigma = sigma_for(*settings.privacy_budget)
        self._settings = settings
        self._folder = state / "runs" / run / "private"
        self._path = self._folder / "run.json"
        self.id = self._read()["id"] if self._path.exists() else secrets.token_hex(16)

    def _read(self) -> dict[str, Any]:
        return read_mapping(self._path, Version.PRIVATE_RUN)

    def open(self) -> dict[str, Any]:
        """Fix the run's settings, since its stored replies fit no others. Returns what the log's opening says of it."""
        fixed = _fixed_settings(self._settings)
        if not self._path.exists():
            write_json(self._path, {"id": self.id, "settings": fixed}, Version.PRIVATE_RUN)
        elif _fixed_settings(validated(type(self._settings), self._read()["settings"], self._path)) != fixed:
            raise Refusal("private settings", "A private run cannot resume with other settings.")
        return {"privacy": {"id": self.id, "sigma": self.sigma}}

    def admit(self, step: Step[Any, Any]) -> PrivateStep[Any, Any]:
        """Return the step if it is a private one, and refuse any other."""
        if not isinstance(step, PrivateStep):
            raise Refusal("not noised", f"The step {step.name} is not private, and the run is.")
        return step

    def run(self, asked: Step[Any, Any], site: Site[Any], request: Record) -> Record:
        """Do a step, and add this site's part of its sum's noise. A repeat draws none."""
        step = self.admit(asked)
        if not step.share:
            step.exact(site, request)
            return Empty()
        if not (isinstance(request, NoisedRequest) and 0 <= request.number < step.times and site.round == 0):
            raise Refusal("not noised", f"The budget has no share for this sum of {step.name}.")
        sharers = noise_sharers(site.settings, len(site.summed_with), masked=bool(site.summed_with))
        site.fewest_summed = max(site.fewest_summed, sharers)
        path = self._folder / f"{step.name}-{request.number}.safetensors"
        if not path.exists():
            exact = step.exact(site, request).sum.values
            values = noised(np.nan_to_num(exact), self.sigma / (step.share * sharers) ** 0.5)
            write_record(path, _Stored(values=values, sharers=sharers), Version.NOISED_REPLY, mode=0o600)
        stored = read_record(path, _Stored, Version.NOISED_REPLY)
        if sharers < stored.sharers:
            raise Refusal("private settings", f"The noise of this reply was sized for a sum of {stored.sharers} sites.")
        return step.reply_type(sum=Aggregate(count=0, values=stored.values))
