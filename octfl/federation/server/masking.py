"""The coordinator's side of secure aggregation: whether a run is masked, and each sum's exchanges."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.common.text import counted
from octfl.federation.privacy import masks
from octfl.federation.privacy.gate import Census, Gate, is_finite
from octfl.federation.protocol.records import Record, RecordT, decode, encode
from octfl.federation.protocol.sums import (
    REVEAL,
    Announcement,
    MaskedReply,
    MaskedRequest,
    Sealed,
    Seeds,
    SignedKey,
    Terms,
)
from octfl.federation.protocol.vector import Layout, clear_part
from octfl.federation.server.attendance import SitesMissing, gone_since
from octfl.federation.settings import Settings
from octfl.federation.step import ReplyT, RequestT, Step
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version

if TYPE_CHECKING:
    from octfl.federation.server.exchange import Federation

MASKING = "masking.safetensors"


class SumLost(RunError):
    """A site on a masked sum's announced list is lost, so that the sum cannot be had."""


@dataclass
class Sum(Generic[RecordT]):
    """The sum of a step's replies.

    Attributes:
        each: The reply of each site in the sum. Under masks it has only the fields that are `PerSite`.
    """

    each: dict[str, RecordT]
    _add: Callable[[], RecordT]

    @cached_property
    def total(self) -> RecordT:
        """The sums of all other fields. Nothing in it is absent: what no site reported is zero."""
        return self._add()


def may_mask(settings: Settings, sites: int, decided: bool | None) -> bool:
    """Whether a method that only sums is to be masked, if its sites can.

    Args:
        decided: What the run has stored, which never changes.
    """
    wanted = settings.secure_aggregation
    if decided is not None and wanted not in ("auto", decided):
        raise InputError(
            f"The run began {'with' if decided else 'without'} secure aggregation, and keeps to that. Resume it with "
            "secure_aggregation=auto, or start a new run."
        )
    if decided is not None:
        return decided
    if wanted is True and sites < masks.FEWEST_SITES:
        raise InputError(
            f"Secure aggregation needs at least {masks.FEWEST_SITES} sites, and the run has {sites}. Add a site, or "
            "set 'secure_aggregation' to auto."
        )
    return settings.quorum(sites) >= masks.FEWEST_SITES if wanted == "auto" else wanted


def require_enough(federation: "Federation", sites: list[str]) -> None:
    """Stop the round, or have it wait, if these sites are too few for a masked sum."""
    if len(sites) < masks.FEWEST_SITES:
        raise SitesMissing(
            f"{federation._when()}, only {counted(len(sites), 'site')} could take part in a sum, and secure "
            f"aggregation needs {masks.FEWEST_SITES}. {federation.who_is_missing()}"
        )


class _Saved(Record):
    """The sites' keys, and the announced lists of the latest round that has any, by the kind of step."""

    keys: dict[str, SignedKey] = {}
    round: int = 0
    lists: dict[str, list[str]] = {}


class MaskedSums:
    """The masked sums of a run. What a resumed run needs of them is in the run's folder."""

    def __init__(self, federation: "Federation", folder: Path) -> None:
        self._federation, self._path = federation, folder / MASKING
        self._saved = _Saved()
        if self._path.exists():
            try:
                self._saved = decode(self._path.read_bytes(), _Saved, self._path, Version.MASKING)
            except ValueError:
                raise InputError(f"{self._path} is damaged. Restore it, or start a new run.") from None
        self._saved.keys |= federation._keys
        self._save()

    def _save(self) -> None:
        write_atomic(self._path, encode(self._saved, Version.MASKING))

    def sum(
        self, step: Step[RequestT, ReplyT], request: RequestT, sites: Iterable[str], items: int, census: Census | None
    ) -> Sum[ReplyT]:
        """Do the work of `Federation.sum` under masks."""
        federation, saved = self._federation, self._saved
        saved.keys |= federation._keys
        kind = "any site" if step._uses_unlabelled else "sites with labels"
        if saved.round != federation.round:
            saved.round, saved.lists = federation.round, {}
        if listed := saved.lists.get(kind):
            self._require_all(listed, set(federation.samples) - federation.missing.keys())
        for site in (keyless := set(sites := list(sites)) - saved.keys.keys()):
            federation.missing.setdefault(site, "it has sent no key for secure aggregation")
        asked = listed or sorted(set(sites) - keyless - federation.missing.keys())
        require_enough(federation, asked)

        keys = {site: saved.keys[site] for site in asked}
        terms = Terms(exchange=secrets.token_hex(32), keys=keys, listed=bool(listed), items=items, census=census)
        gate = Gate.after(request, federation.settings.dimensions())
        layout = Layout(step.reply_type, gate, items, masked=True)
        masked = MaskedRequest(masking=terms, request=request.model_dump())
        total, each, wrapped = self._collect(step, masked, gate, layout.size)
        if listed:
            self._require_all(listed, each)
        else:
            federation._require_quorum()
            require_enough(federation, list(each))
            saved.lists[kind] = list(each)
            self._save()  # before any site hears of the list, so that a repeated round keeps to it
            self._unmask(total, terms, list(each))
        values = masks.from_fixed(total)
        if values[-1] != len(each):
            raise RunError(
                f"In round {federation.round}, the masks of {', '.join(each)} did not cancel, so a message was damaged "
                "or a site is faulty. Resume the run."
            )
        classes = len(federation.classes)
        sealed = [
            Sealed(
                sealed_rows=total[place].reshape(-1, classes),
                last_row=values[place.stop : place.stop + classes],
                exchange=terms.exchange,
                part=part,
                wrapped=wrapped,
            )
            for part, place in enumerate(layout.sealed)
        ]
        return Sum(each, lambda: layout.unflatten(values, sealed))

    def _collect(
        self, step: Step[Any, Any], request: MaskedRequest, gate: Gate, size: int
    ) -> tuple[np.ndarray, dict[str, Any], dict[str, str]]:
        """The sum of the sound masked replies, what each of them has in the clear, and the keys to its sealed parts."""
        federation, total, each, wrapped = self._federation, np.zeros(size + 1, masks.WORD), {}, {}
        declared: type[Record] = step.reply_type
        kind = clear_part(declared)
        bodies = federation._bodies(step.name, dict.fromkeys(request.masking.keys, request))
        if not request.masking.listed:  # a site that went while others worked could not reveal its seeds
            federation.missing |= gone_since(federation._link, bodies)
        for site, body in bodies.items():
            if site in federation.missing:
                continue
            try:
                reply = MaskedReply.model_validate(body)
                clear = gate.release(kind.model_validate(reply.clear))
                if (reply.masked.dtype, reply.masked.shape) != (total.dtype, total.shape) or not is_finite(clear):
                    raise ValueError("not a masked reply")
            except ValueError:
                federation.reject(site)
                continue
            total += reply.masked
            each[site] = clear
            wrapped.update(reply.wrapped)
        return total, each, wrapped

    def _unmask(self, total: np.ndarray, terms: Terms, listed: list[str]) -> None:
        """Announce the list, and take the masks that do not cancel off `total`. A site that is lost is asked twice."""
        federation, announcement = self._federation, Announcement(exchange=terms.exchange, sites=listed)
        seeds = self._revealed(announcement, listed, terms.keys.keys() - set(listed))
        if lost := [site for site in listed if site not in seeds]:
            for site in lost:
                log.info("Asking %s again for its seeds: %s.", site, federation.missing.pop(site))
            seeds |= self._revealed(announcement, lost, terms.keys.keys() - set(listed))
        self._require_all(listed, seeds)
        for site, found in seeds.items():
            masks.unmask(total, site, bytes.fromhex(found.own), {s: bytes.fromhex(x) for s, x in found.pairs.items()})

    def _revealed(self, announcement: Announcement, sites: list[str], absent: set[str]) -> dict[str, Seeds]:
        seeds = {}
        for site, body in self._federation._bodies(REVEAL, dict.fromkeys(sites, announcement)).items():
            try:
                if (found := Seeds.model_validate(body)).pairs.keys() != absent:
                    raise ValueError("not the seeds that were asked for")
                seeds[site] = found
            except ValueError:
                self._federation.reject(site)
        return seeds

    def _require_all(self, listed: list[str], present: Mapping[str, Any] | set[str]) -> None:
        federation = self._federation
        if lost := [site for site in listed if site not in present]:
            for site in lost:
                federation.missing.setdefault(site, "it is not in this job")
            raise (SitesMissing if federation._will_wait() else SumLost)(
                f"{federation._when()}, a masked sum could not be finished without {', '.join(lost)}, and may not be "
                f"taken over other sites. {federation.who_is_missing()} Resume the run when every one of "
                f"{', '.join(listed)} is back, or start a new run."
            )
