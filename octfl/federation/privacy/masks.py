"""Masks that cancel in a sum (Bonawitz et al., CCS 2017), from the primitives of `cryptography`.

Values become 64-bit fixed point, which adds modulo 2⁶⁴. A mask is the ChaCha20 key stream of a 256-bit seed. Two sites
derive a seed from their X25519 secret; the one whose name sorts first adds its mask, and the other subtracts it.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

FEWEST_SITES = 2
"""The fewest sites whose masks hide their values from the coordinator."""
FEWEST_TO_HIDE_FROM_SITES = 3
"""Each of two sites can subtract its own value from their sum, and have the other's."""
FRACTION_BITS = 24
SEED_BYTES = 32
WORD = np.dtype("<u8")
_CHUNK = 2**15  # words; a chunk stays in the processor's cache while every mask is applied to it


class OutOfRange(ValueError):
    """A value is not finite, or is so large that a sum could wrap around."""


def limit(sites: int) -> float:
    """The size that each site's values must stay below, so that their sum fits."""
    return 2.0 ** (63 - FRACTION_BITS - (sites - 1).bit_length())


def to_fixed(values: np.ndarray, sites: int) -> np.ndarray:
    """Round a vector to fixed point, for a sum over at most that many sites."""
    words = np.empty(len(values), "<i8")
    for start in range(0, len(values), _CHUNK):
        scaled = np.rint(np.multiply(values[start : start + _CHUNK], 2.0**FRACTION_BITS, dtype=np.float64))
        if not np.abs(scaled).max() < limit(sites) * 2.0**FRACTION_BITS:
            raise OutOfRange(f"A sum over {sites} sites takes only finite values below {limit(sites):.3g}.")
        words[start : start + _CHUNK] = scaled
    return words.view(WORD)


def from_fixed(words: np.ndarray) -> np.ndarray:
    """The values of a vector in fixed point, in float64."""
    return words.view("<i8") * 2.0**-FRACTION_BITS


def new_key() -> bytes:
    """A private X25519 key, from the system's random source."""
    return X25519PrivateKey.generate().private_bytes_raw()


def public_key(private: bytes) -> bytes:
    """The public half of an X25519 key."""
    return X25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def shared_secret(private: bytes, public: bytes) -> bytes:
    """The secret of two sites, from one's private key and the other's public one. A weak key raises ValueError."""
    return X25519PrivateKey.from_private_bytes(private).exchange(X25519PublicKey.from_public_bytes(public))


def pair_seed(secret: bytes, exchange: bytes, context: bytes) -> bytes:
    """Two sites' seed for one exchange. Sites that were told different contexts get masks that do not cancel."""
    return HKDF(SHA256(), SEED_BYTES, salt=exchange, info=context).derive(secret)


def seal_seed(key: bytes, exchange: bytes, part: int) -> bytes:
    """The seed of the mask that keeps one part of an exchange's sum from everyone who lacks `key`."""
    return pair_seed(key, exchange, b"octfl seal %d" % part)


def sealing_key(private: bytes, exchange: bytes) -> bytes:
    """A site's key for sealing parts of one exchange's sum."""
    return pair_seed(private, exchange, b"octfl sealing key")


def wrap(key: bytes, secret: bytes, exchange: bytes) -> bytes:
    """Encrypt a sealing key for the site that shares `secret`, by AES key wrap (RFC 3394)."""
    return aes_key_wrap(pair_seed(secret, exchange, b"octfl key wrap"), key)


def unwrap(wrapped: bytes, secret: bytes, exchange: bytes) -> bytes:
    """Undo `wrap`. Raises ValueError if the key was wrapped for another site or exchange."""
    try:
        return aes_key_unwrap(pair_seed(secret, exchange, b"octfl key wrap"), wrapped)
    except InvalidUnwrap:
        raise ValueError("not a key that was wrapped for this site") from None


def apply_masks(words: np.ndarray, plus: Iterable[bytes], minus: Iterable[bytes]) -> None:
    """Add the masks of some seeds to `words`, and subtract those of others, in place."""
    streams = [
        (operation, Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor())  # a seed has one use: no nonce
        for operation, seeds in ((np.add, plus), (np.subtract, minus))
        for seed in seeds
    ]
    zeros = memoryview(bytes(_CHUNK * WORD.itemsize))
    buffer = bytearray(_CHUNK * WORD.itemsize)
    for start in range(0, len(words), _CHUNK):
        part = words[start : start + _CHUNK]
        for operation, stream in streams:
            stream.update_into(zeros[: part.nbytes], buffer)
            operation(part, np.frombuffer(buffer, WORD, len(part)), out=part)


def _signed(site: str, own: bytes | None, pairs: Mapping[str, bytes]) -> tuple[list[bytes], list[bytes]]:
    """The seeds whose masks a site adds, and those that it subtracts."""
    plus = [seed for other, seed in pairs.items() if site < other]
    minus = [seed for other, seed in pairs.items() if site > other]
    if own:
        plus.append(own)
    return plus, minus


def mask(words: np.ndarray, site: str, own: bytes | None, pairs: Mapping[str, bytes]) -> None:
    """Cover a site's `words` in place, with the mask of its `own` seed, if any, and one for each other site."""
    apply_masks(words, *_signed(site, own, pairs))


def unmask(total: np.ndarray, site: str, own: bytes, absent: Mapping[str, bytes]) -> None:
    """Take off `total`, in place, those of a site's masks that nothing cancels: its own, and those for absent sites."""
    plus, minus = _signed(site, own, absent)
    apply_masks(total, minus, plus)
