"""An entry's fields, and their RFC 8785 form.

The `rfc8785` library writes every entry. The reader first tries msgspec's compiled encoder with sorted keys, which
gives the same bytes for text, nulls and short numbers, and passes whatever is in doubt to the library. A site verifies
its log before every run, and that takes 8 s of CPU for each million entries, against 53 s with the library alone.
"""

import math
import re
from typing import Annotated, Any, TypedDict

import msgspec
import rfc8785

MAX_NUMBER = 2**53 - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_NUMBER)]


class Fields(TypedDict):
    """The fields that an entry's hash covers."""

    format: _Count
    seq: _Count
    prev: str
    site: str
    time: str
    action: str
    actor: str
    actor_type: str
    run: str | None
    round: _Count | None
    scan: str | None
    image: str | None
    old: str | None
    new: str | None
    reason: str | None
    scores: dict[str, int | float | str] | None
    model: str | None
    detail: dict[str, Any]


_decode = msgspec.json.Decoder(Fields).decode
_encode = msgspec.json.Encoder(order="sorted").encode
_MAYBE_HUGE = re.compile(rb"[:,\[]-?(?:[0-9]{16}|[0-9.]+e\+)")
_SHORT_DECIMALS = re.compile(rb'\{(?:"[a-z][a-z0-9_ ]*":-?[0-9]{1,9}(?:\.[0-9]{0,5}[1-9])?[,}])+')
"""A flat object of short decimal numbers, such as an entry's scores, which both encoders write alike."""


def huge_as_text(value: Any) -> Any:
    """Return `value`, with each number that is too large for the log turned into text."""
    if isinstance(value, dict):
        return {key: huge_as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [huge_as_text(item) for item in value]
    if isinstance(value, tuple):
        return tuple(map(huge_as_text, value))
    if isinstance(value, int | float) and MAX_NUMBER < abs(value) < math.inf:
        return repr(value)
    return value


def canonical(value: Any) -> bytes:
    """Encode a value in RFC 8785 form. Raises ValueError if it has none, or holds a number beyond 2^53 - 1.

    The RFC would print the float 1e18 as an integer that it forbids when read back.
    """
    text = rfc8785.dumps(value)
    if _MAYBE_HUGE.search(text) and huge_as_text(value) != value:
        raise ValueError("a number is beyond 2^53 - 1")
    return text


def _encoders_agree(nested: Any) -> bool:
    if not nested:
        return True
    text = _encode(nested)
    return bool(_SHORT_DECIMALS.fullmatch(text)) or text == canonical(nested)


def read_if_canonical(text: bytes) -> dict[str, Any] | None:
    """Decode `text` if it is surely in RFC 8785 form. None means that only `canonical` can tell."""
    try:
        fields: Any = _decode(text)
        sure = _encode(fields) == text and _encoders_agree(fields["scores"]) and _encoders_agree(fields["detail"])
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None
    return fields if sure else None


def schema_mismatch(fields: dict[str, Any]) -> str | None:
    """Say which field is missing or of the wrong type, if any."""
    try:
        msgspec.convert(fields, Fields)
    except msgspec.ValidationError as error:
        return str(error)
    return None
