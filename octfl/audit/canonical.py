"""An entry's fields, and their RFC 8785 form.

The `rfc8785` library defines that form, but is too slow for a million entries. Text, nulls and small whole numbers
look the same from a compiled encoder with sorted keys, so it is used wherever the two are known to agree.
"""

import re
from typing import Annotated, Any, TypedDict

import msgspec
import rfc8785

LARGEST = 2**53 - 1
_Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST)]


class Fields(TypedDict):
    """What an entry's hash covers."""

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


_decode, _encode = msgspec.json.Decoder(Fields).decode, msgspec.json.Encoder(order="sorted").encode
_SHORT_DECIMALS = re.compile(rb'\{(?:"[a-z][a-z0-9_ ]*":-?[0-9]{1,9}(?:\.[0-9]{0,5}[1-9])?[,}])+')


def _encoders_agree(nested: Any) -> bool:
    if not nested:
        return True
    text = _encode(nested)
    return bool(_SHORT_DECIMALS.fullmatch(text)) or text == rfc8785.dumps(nested)


def read_if_canonical(text: bytes) -> dict[str, Any] | None:
    """The fields in `text` if it is surely their RFC 8785 form. None means that it takes a closer look to tell."""
    try:
        fields: Any = _decode(text)
        sure = _encode(fields) == text and _encoders_agree(fields["scores"]) and _encoders_agree(fields["detail"])
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return None
    return fields if sure else None


def canonical(fields: dict[str, Any]) -> bytes:
    """The RFC 8785 form. Raises ValueError for a value that has none."""
    try:
        if read_if_canonical(text := _encode(fields)) == fields:
            return text
    except (TypeError, ValueError):
        pass
    return rfc8785.dumps(fields)


def misfit(fields: dict[str, Any]) -> str | None:
    """Which field is missing or of the wrong type, if any."""
    try:
        msgspec.convert(fields, Fields)
    except msgspec.ValidationError as error:
        return str(error)
    return None
