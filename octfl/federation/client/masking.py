"""A site's side of secure aggregation: its key, its masks, and its checks of what the coordinator asks for.

All that a restart must not lose is in `STATE/runs/RUN/masks/`, and is synced before the reply that relies on it leaves.
"""

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from octfl.audit.log import BrokenLog
from octfl.federation.privacy import masks, signatures
from octfl.federation.privacy.gate import Gate, is_finite
from octfl.federation.protocol.messages import Refusal, Request
from octfl.federation.protocol.records import Record, RecordT, read_record, write_record
from octfl.federation.protocol.sums import (
    Announcement,
    Hex32,
    MaskedReply,
    Sealed,
    Seeds,
    SignedKey,
    Terms,
    key_statement,
)
from octfl.federation.protocol.vector import Layout, Slot, clear_part
from octfl.storage.versions import Version
from octfl.training.loop import Diverged


class _Key(Record):
    private: Hex32


class _Masked(Record):
    """One masked reply. `digest` is the hash of its value and terms. `seeds` are kept if some are to be revealed."""

    step: str
    digest: str
    fewest: int
    seeds: Seeds | None


class _Round(Record):
    """A round's masked replies, by exchange, and the list of sites that each of its steps is summed over."""

    replies: dict[str, _Masked] = {}
    lists: dict[str, list[str]] = {}

    def fix_list(self, step: str, sites: list[str], fewest: int) -> None:
        """Fix the sites that a step is summed over. Sums over two different lists would reveal single replies."""
        if len(sites) < fewest:
            raise Refusal("few sites", f"The job asks for a sum over {len(sites)} sites, and {fewest} are the fewest.")
        if self.lists.setdefault(step, sites) != sites:
            raise Refusal(
                "other list",
                f"The step {step} was summed over {', '.join(self.lists[step])} in this round, and the job now asks "
                f"for its sum over {', '.join(sites)}.",
            )


class SiteMasks:
    """One site's masks in one run. `kit` is its kit's `startup/` folder, which a simulated site lacks."""

    def __init__(self, site: str, state: Path, run: str, kit: Path | None) -> None:
        self._site = site
        self._run = run
        self._kit = kit
        self._folder = state / "runs" / run / "masks"

    def _read(self, name: str, kind: type[RecordT]) -> RecordT | None:
        path = self._folder / f"{name}.safetensors"
        try:
            return read_record(path, kind, Version.SITE_MASKS) if path.exists() else None
        except ValueError as error:
            raise BrokenLog(f"{path} is damaged. Restore it, or start a new run.") from error

    def _write(self, name: str, record: Record) -> None:
        write_record(self._folder / f"{name}.safetensors", record, Version.SITE_MASKS, mode=0o600)

    def _private_key(self) -> bytes:
        with FileLock(self._folder / "lock"):
            stored = self._read("key", _Key)
            if not stored:
                stored = _Key(private=masks.new_key().hex())
                self._write("key", stored)
        return bytes.fromhex(stored.private)

    @contextmanager
    def _round(self, number: int) -> Iterator[_Round]:
        """A round's record, which is stored again unless an error is raised."""
        with FileLock(self._folder / "lock"):
            saved = self._read(f"round-{number}", _Round) or _Round()
            yield saved
            self._write(f"round-{number}", saved)

    def signed_key(self) -> SignedKey:
        """The site's public key for this run, which is made when it is first asked for."""
        key = masks.public_key(self._private_key()).hex()
        if not self._kit:
            return SignedKey(key=key)
        try:
            signature = signatures.sign(
                key_statement(self._run, self._site, key), (self._kit / "client.key").read_bytes()
            )
            return SignedKey(key=key, signature=signature.hex(), certificate=(self._kit / "client.crt").read_text())
        except (OSError, ValueError, TypeError) as error:
            raise Refusal("kit", f"Cannot sign with client.key and client.crt in {self._kit}: {error}") from error

    def _shared_secrets(self, terms: Terms) -> dict[str, bytes]:
        """The site's secret with each other site of a sum."""
        own = terms.keys.get(self._site)
        if own is None or own.key != masks.public_key(self._private_key()).hex():
            raise Refusal("key", f"The job does not have the key in {self._folder}. Was the state folder replaced?")
        return {other: self._secret_with(other, key) for other, key in terms.keys.items() if other != self._site}

    def _secret_with(self, other: str, signed: SignedKey) -> bytes:
        """The site's secret with another, after checking the signature of its key."""
        try:
            if self._kit:
                signatures.verify(
                    key_statement(self._run, other, signed.key),
                    bytes.fromhex(signed.signature),
                    signed.certificate.encode(),
                    signer=other,
                    root=(self._kit / "rootCA.pem").read_bytes(),
                )
            return masks.shared_secret(self._private_key(), bytes.fromhex(signed.key))
        except ValueError as error:
            raise Refusal("key", f"The key of {other} cannot be trusted: {error}.") from error

    def cover(self, request: Request, terms: Terms, reply: Record, gate: Gate, fewest: int) -> dict[str, Any]:
        """Mask a reply that has passed the gate, and return the body to send. Its sum must cover `fewest` sites."""
        layout = Layout(type(reply), gate, terms.items)
        words = _in_fixed_point(reply, layout, len(terms.keys))
        shared = self._shared_secrets(terms)
        if layout.sealed and not terms.listed:
            raise Refusal("clear", f"The job asks for sealed sums of {request.step} before it has listed the sites.")
        exchange = bytes.fromhex(terms.exchange)
        context = terms.context(self._run, request.round, request.step)
        pairs = {other: masks.pair_seed(secret, exchange, context) for other, secret in shared.items()}
        digest = hashlib.sha256(context)
        digest.update(words.data)

        own_seed = self._record_reply(request, terms, digest.hexdigest(), pairs, fewest)
        masks.mask(words, self._site, own_seed, pairs)
        wrapped = {}
        if layout.sealed and self._site == min(terms.keys):
            readers = {reader: self._secret_with(reader, key) for reader, key in terms.readers.items()}
            wrapped = self._seal(words, layout.sealed, exchange, readers | shared)
        clear = reply.model_dump(include=set(clear_part(type(reply)).model_fields))
        return MaskedReply(masked=words, clear=clear, wrapped=wrapped).model_dump()

    def _record_reply(
        self, request: Request, terms: Terms, digest: str, pairs: dict[str, bytes], fewest: int
    ) -> bytes | None:
        """Store what is being masked, so that no mask ever covers two values. Returns the site's own seed, if any."""
        seeds = Seeds(own=secrets.token_hex(masks.SEED_BYTES), pairs={s: seed.hex() for s, seed in pairs.items()})
        fresh = _Masked(step=request.step, digest=digest, fewest=fewest, seeds=None if terms.listed else seeds)
        with self._round(request.round) as saved:
            recorded = saved.replies.setdefault(terms.exchange, fresh)
            if recorded.digest != digest:
                raise Refusal("used masks", f"The job repeats an exchange of {request.step}, whose reply has changed.")
            if terms.listed:
                saved.fix_list(request.step, sorted(terms.keys), fewest)
        return bytes.fromhex(recorded.seeds.own) if recorded.seeds else None

    def _seal(self, words: np.ndarray, slots: list[Slot], exchange: bytes, shared: dict[str, bytes]) -> dict[str, str]:
        """Add masks that nothing cancels in `slots`. Returns their key, wrapped for each other site."""
        key = masks.sealing_key(self._private_key(), exchange)
        for part, slot in enumerate(slots):
            masks.apply_masks(words[slot.place], [masks.seal_seed(key, exchange, part)], [])
        return {other: masks.wrap(key, secret, exchange).hex() for other, secret in shared.items()}

    def unsealed(self, body: Any) -> Any:
        """A request's body, with an array in place of each sealed sum."""
        if isinstance(body, list):
            return [self.unsealed(item) for item in body]
        if not isinstance(body, dict):
            return body
        if body.keys() == Sealed.model_fields.keys():
            return self._open(Sealed.model_validate(body))
        return {name: self.unsealed(item) for name, item in body.items()}

    def _open(self, sealed: Sealed) -> np.ndarray:
        sealer, sealers_key = sealed.sealer
        exchange = bytes.fromhex(sealed.exchange)
        if sealer == self._site:
            key = masks.sealing_key(self._private_key(), exchange)
        else:
            wrapped = bytes.fromhex(sealed.wrapped.get(self._site, ""))
            key = masks.unwrap(wrapped, self._secret_with(sealer, sealers_key), exchange)
        words = sealed.words.flatten()
        masks.apply_masks(words, [], [masks.seal_seed(key, exchange, sealed.part)])
        return masks.from_fixed(words).reshape(sealed.words.shape)

    def reveal(self, request: Request) -> dict[str, Any]:
        """Save the announced list, and give the site's own seed and its seeds with the sites that are not on it."""
        announced = Announcement.model_validate(request.body)
        listed = set(announced.sites)
        with self._round(request.round) as saved:
            masked = saved.replies.get(announced.exchange)
            if not masked or not masked.seeds or listed - masked.seeds.pairs.keys() != {self._site}:
                raise Refusal("other list", "The job asks for the seeds of a sum that this site did not take part in.")
            saved.fix_list(masked.step, sorted(listed), masked.fewest)
        absent = {other: seed for other, seed in masked.seeds.pairs.items() if other not in listed}
        return Seeds(own=masked.seeds.own, pairs=absent).model_dump()


def _in_fixed_point(reply: Record, layout: Layout[Any], sites: int) -> np.ndarray:
    """A reply's summed fields, and a final 1. Only the site can now see a number that is not finite."""
    vector = layout.flatten(reply, spare=1)
    vector[-1] = 1
    try:
        return masks.to_fixed(vector, sites)
    except masks.OutOfRange as error:
        if not is_finite(reply):
            raise Diverged("The reply holds numbers that are not finite. Lower 'learning_rate'.") from error
        raise Refusal("range", str(error)) from error
