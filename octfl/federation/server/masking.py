"""The coordinator's side of secure aggregation. `protocol/sums.py` describes the exchanges."""

import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.common.text import counted
from octfl.federation.privacy import masks
from octfl.federation.privacy.gate import Gate, is_finite
from octfl.federation.protocol.records import Record, read_record, write_record
from octfl.federation.protocol.statistics import Census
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
from octfl.federation.server.aggregation import Sum, SumLost
from octfl.federation.server.channel import Channel
from octfl.federation.server.roster import Roster, SitesMissing
from octfl.federation.step import ReplyT, RequestT, Step
from octfl.storage.versions import Version

MASKING = "masking.safetensors"


def require_enough_to_mask(roster: Roster, sites: Collection[str]) -> None:
    """Stop the round, or have it wait, if these sites are too few for a masked sum."""
    if len(sites) < masks.FEWEST_SITES:
        raise SitesMissing(
            f"{roster.describe_round()}, only {counted(len(sites), 'site')} could take part in a sum, and secure "
            f"aggregation needs {masks.FEWEST_SITES}. {roster.describe_missing()}"
        )


class _Saved(Record):
    """The announced lists of the latest round that has any, by the kind of step."""

    round: int = 0
    lists: dict[str, list[str]] = {}


@dataclass
class _Collected:
    """The valid replies to one masked request.

    Attributes:
        words: The sum of their masked vectors.
        clear: Each site's `PerSite` fields.
        wrapped: The key to the sealed parts, wrapped for each site.
    """

    words: np.ndarray
    clear: dict[str, Any] = field(default_factory=dict)
    wrapped: dict[str, str] = field(default_factory=dict)


class MaskedAggregator:
    """Adds up masked replies, and learns only their total. What a resumed run needs is kept in the run's folder."""

    def __init__(self, channel: Channel, folder: Path) -> None:
        self._channel = channel
        self._roster = channel.roster
        self._path = folder / MASKING
        try:
            self._saved = read_record(self._path, _Saved, Version.MASKING) if self._path.exists() else _Saved()
        except ValueError:
            raise InputError(f"{self._path} is damaged. Restore it, or start a new run.") from None

    def sum(
        self,
        step: Step[RequestT, ReplyT],
        request: RequestT,
        sites: Iterable[str],
        items: int,
        census: Census | None,
    ) -> Sum[ReplyT]:
        """Have `sites` run `step` under masks. A round's later sums are over the sites that answered its first."""
        lists = self._lists_of_this_round()
        kind = "any site" if step.works_without_labels else "sites with labels"
        announced = lists.get(kind)
        if announced:
            self._require_all(announced, self._roster.present(announced))
        asked = announced or sorted(self._roster.present(sites))
        self._require_enough(asked)

        terms = Terms(
            exchange=secrets.token_hex(32),
            keys=self._keys_of(asked),
            listed=bool(announced),
            items=items,
            census=census,
            readers=self._keys_of(
                [site for site in self._roster.present(self._roster.sites_without_labels) if site not in asked]
            ),
        )
        gate = self._channel.gate_for(request)
        layout = Layout(step.reply_type, gate, items)
        collected = self._collect(step, MaskedRequest(masking=terms, request=request.model_dump()), gate, layout.size)
        answered = list(collected.clear)
        if announced:
            self._require_all(announced, answered)
        else:
            self._channel.require_quorum()
            self._require_enough(answered)
            lists[kind] = answered
            self._save()  # before any site hears of the list, so that a repeated round keeps to it
            self._remove_masks(collected.words, terms, answered)
        return self._opened(collected, layout, terms)

    def _require_enough(self, sites: list[str]) -> None:
        """A `MaskedStep` of a run that is otherwise unmasked may have a single site."""
        if self._channel.settings.secure_aggregation or not sites:
            require_enough_to_mask(self._roster, sites)

    def _keys_of(self, sites: list[str]) -> dict[str, SignedKey]:
        keys = {site: self._roster.greetings[site].key for site in sites}
        return {site: key for site, key in keys.items() if key}

    def _save(self) -> None:
        write_record(self._path, self._saved, Version.MASKING)

    def _lists_of_this_round(self) -> dict[str, list[str]]:
        if self._saved.round != self._roster.round:
            self._saved.round = self._roster.round
            self._saved.lists = {}
        return self._saved.lists

    def _collect(self, step: Step[Any, Any], request: MaskedRequest, gate: Gate, size: int) -> _Collected:
        bodies = self._channel.bodies(step.name, dict.fromkeys(request.masking.keys, request))
        if not request.masking.listed:  # a site that left while others worked could not reveal its seeds
            self._roster.missing |= self._channel.attendance.give_up_on_absent(bodies)
        collected = _Collected(np.zeros(size + 1, masks.WORD))
        reply_type: type[Record] = step.reply_type
        clear_type = clear_part(reply_type)
        for site in self._roster.present(bodies):
            try:
                reply = MaskedReply.model_validate(bodies[site])
                clear = gate.apply(clear_type.model_validate(reply.clear))
            except ValueError:
                self._roster.reject(site)
                continue
            if reply.masked.dtype != masks.WORD or reply.masked.shape != (size + 1,) or not is_finite(clear):
                self._roster.reject(site)
                continue
            collected.words += reply.masked
            collected.clear[site] = clear
            collected.wrapped.update(reply.wrapped)
        return collected

    def _remove_masks(self, words: np.ndarray, terms: Terms, listed: list[str]) -> None:
        """Announce the list, and take the masks that do not cancel off `words`. A site that is lost is asked twice."""
        announcement = Announcement(exchange=terms.exchange, sites=listed)
        absent = terms.keys.keys() - set(listed)
        seeds = self._ask_for_seeds(announcement, listed, absent)
        lost = [site for site in listed if site not in seeds]
        for site in lost:
            log.info("Asking %s again for its seeds: %s.", site, self._roster.missing.pop(site))
        seeds |= self._ask_for_seeds(announcement, lost, absent)
        self._require_all(listed, seeds)
        for site, revealed in seeds.items():
            pairs = {other: bytes.fromhex(seed) for other, seed in revealed.pairs.items()}
            masks.unmask(words, site, bytes.fromhex(revealed.own), pairs)

    def _ask_for_seeds(self, announcement: Announcement, sites: list[str], absent: set[str]) -> dict[str, Seeds]:
        seeds = {}
        for site, body in self._channel.bodies(REVEAL, dict.fromkeys(sites, announcement)).items():
            try:
                revealed = Seeds.model_validate(body)
            except ValueError:
                revealed = None
            if revealed and revealed.pairs.keys() == absent:
                seeds[site] = revealed
            else:
                self._roster.reject(site)
        return seeds

    def _opened(self, collected: _Collected, layout: Layout[ReplyT], terms: Terms) -> Sum[ReplyT]:
        """Read a total whose masks have cancelled. Its sealed parts stay in fixed point, for the sites to open."""
        values = masks.from_fixed(collected.words)
        if values[-1] != len(collected.clear):
            raise RunError(
                f"In round {self._roster.round}, the masks of {', '.join(collected.clear)} did not cancel, so a "
                "message was damaged or a site is faulty. Resume the run."
            )
        sealer = min(terms.keys)
        sealed = {
            slot: Sealed(
                words=collected.words[slot.place].reshape(slot.shape),
                exchange=terms.exchange,
                part=part,
                sealer=(sealer, terms.keys[sealer]),
                wrapped=collected.wrapped,
            )
            for part, slot in enumerate(layout.sealed)
        }
        return Sum(collected.clear, lambda: layout.unflatten(values, sealed))

    def _require_all(self, listed: list[str], present: Collection[str]) -> None:
        lost = [site for site in listed if site not in present]
        if not lost:
            return
        for site in lost:
            self._roster.missing.setdefault(site, "it is not in this job")
        error = SitesMissing if self._channel.attendance.seconds_to_wait() > 0 else SumLost
        raise error(
            f"{self._roster.describe_round()}, a masked sum could not be finished without {', '.join(lost)}, and may "
            f"not be taken over other sites. {self._roster.describe_missing()} Resume the run when every one of "
            f"{', '.join(listed)} is back, or start a new run."
        )
