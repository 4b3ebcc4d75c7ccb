"""A site's side of secure aggregation: its key, its masks, and the rules that it holds the coordinator to.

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
from octfl.federation.protocol.vector import Layout, clear_part
from octfl.storage.versions import Version
from octfl.training.loop import Diverged


class _Key(Record):
    private: Hex32


class _Masked(Record):
    """One masked reply. `digest` stands for its value and its terms; `seeds` are kept if some are to be revealed."""

    step: str
    digest: str
    fewest: int
    seeds: Seeds | None


class _Round(Record):
    """A round's masked replies, by exchange, and the list of sites that each of its steps is summed over."""

    replies: dict[str, _Masked] = {}
    lists: dict[str, list[str]] = {}

    def settle(self, step: str, sites: list[str], fewest: int) -> None:
        """Take `sites` as the step's list. The difference of two sums over other lists would be some sites' replies."""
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
        self._site, self._run, self._kit = site, run, kit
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
            if not (stored := self._read("key", _Key)):
                self._write("key", stored := _Key(private=masks.new_key().hex()))
        return bytes.fromhex(stored.private)

    @contextmanager
    def _round(self, number: int) -> Iterator[_Round]:
        """A round's record, which is stored again unless an error is raised."""
        with FileLock(self._folder / "lock"):
            yield (saved := self._read(f"round-{number}", _Round) or _Round())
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

    def _secrets(self, terms: Terms, others: set[str] | None = None) -> dict[str, bytes]:
        """The site's secret with `others`, by default all, once each one's key has proved to be its own."""
        private, found = self._private_key(), {}
        if self._site not in terms.keys or terms.keys[self._site].key != masks.public_key(private).hex():
            raise Refusal("key", f"The job does not have the key in {self._folder}. Was the state folder replaced?")
        for other in others or terms.keys.keys() - {self._site}:
            signed = terms.keys[other]
            try:
                if self._kit:
                    signatures.verify(
                        key_statement(self._run, other, signed.key),
                        bytes.fromhex(signed.signature),
                        signed.certificate.encode(),
                        signer=other,
                        root=(self._kit / "rootCA.pem").read_bytes(),
                    )
                found[other] = masks.shared_secret(private, bytes.fromhex(signed.key))
            except ValueError as error:
                raise Refusal("key", f"The key of {other} cannot be trusted: {error}.") from error
        return found

    def cover(self, request: Request, terms: Terms, reply: Record, gate: Gate, fewest: int) -> dict[str, Any]:
        """The body that stands for a reply which has passed the gate. Its sum must cover `fewest` sites."""
        layout = Layout(type(reply), gate, terms.items, masked=True)
        words, shared = _in_fixed_point(reply, layout, len(terms.keys)), self._secrets(terms)
        if layout.sealed and not terms.listed:
            raise Refusal(
                "clear", f"The job asks for the sealed sums of {request.step} before it has listed the sites."
            )
        exchange, context = bytes.fromhex(terms.exchange), terms.context(self._run, request.round, request.step)
        pairs = {other: masks.pair_seed(secret, exchange, context) for other, secret in shared.items()}
        digest = hashlib.sha256(context)
        digest.update(words.data)

        seeds = Seeds(own=secrets.token_hex(masks.SEED_BYTES), pairs={s: seed.hex() for s, seed in pairs.items()})
        fresh = _Masked(
            step=request.step, digest=digest.hexdigest(), fewest=fewest, seeds=None if terms.listed else seeds
        )
        with self._round(request.round) as saved:
            masked = saved.replies.setdefault(terms.exchange, fresh)
            if masked.digest != fresh.digest:
                raise Refusal("used masks", f"The job repeats an exchange of {request.step}, whose reply has changed.")
            if terms.listed:
                saved.settle(request.step, sorted(terms.keys), fewest)

        masks.mask(words, self._site, bytes.fromhex(masked.seeds.own) if masked.seeds else None, pairs)
        clear = reply.model_dump(include=set(clear_part(type(reply)).model_fields))
        wrapped = {}
        if layout.sealed and self._site == min(terms.keys):
            key = masks.sealing_key(self._private_key(), exchange)
            for part, place in enumerate(layout.sealed):
                masks.apply_masks(words[place], [masks.seal_seed(key, exchange, part)], [])
            wrapped = {other: masks.wrap(key, secret, exchange).hex() for other, secret in shared.items()}
        return MaskedReply(masked=words, clear=clear, wrapped=wrapped).model_dump()

    def unsealed(self, body: Any, terms: Terms) -> Any:
        """A request's body, with an array in place of each sealed sum. The sums are over the sites of `terms`."""
        if isinstance(body, list):
            return [self.unsealed(item, terms) for item in body]
        if not isinstance(body, dict):
            return body
        if body.keys() != Sealed.model_fields.keys():
            return {name: self.unsealed(item, terms) for name, item in body.items()}
        sealed, sealer = Sealed.model_validate(body), min(terms.keys)
        exchange, words = bytes.fromhex(sealed.exchange), sealed.sealed_rows.flatten()
        if sealer == self._site:
            key = masks.sealing_key(self._private_key(), exchange)
        else:
            wrapped = bytes.fromhex(sealed.wrapped.get(self._site, ""))
            key = masks.unwrap(wrapped, self._secrets(terms, {sealer})[sealer], exchange)
        masks.apply_masks(words, [], [masks.seal_seed(key, exchange, sealed.part)])
        return np.vstack([masks.from_fixed(words).reshape(sealed.sealed_rows.shape), sealed.last_row])

    def reveal(self, request: Request) -> dict[str, Any]:
        """Save the announced list, and give the site's own seed and its seeds with the sites that are not on it."""
        announced = Announcement.model_validate(request.body)
        with self._round(request.round) as saved:
            masked, listed = saved.replies.get(announced.exchange), set(announced.sites)
            if not masked or not masked.seeds or listed - masked.seeds.pairs.keys() != {self._site}:
                raise Refusal("other list", "The job asks for the seeds of a sum that this site had no such part in.")
            saved.settle(masked.step, sorted(listed), masked.fewest)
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
