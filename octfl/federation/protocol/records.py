"""Typed records of plain values and arrays, and their one encoding, for messages and for stored files."""

import json
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError
from safetensors.numpy import load, save

from octfl.storage.files import write_atomic
from octfl.storage.versions import upgraded

PROTOCOL = 2
"""The number that heads every message, from the hello on. Raise it when any request or reply changes."""
_ARRAY = "$array"


class Record(BaseModel):
    """A request, a reply or a piece of state."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


class Empty(Record):
    """A request or reply with nothing in it."""


RecordT = TypeVar("RecordT", bound=Record)


class OtherProtocol(ValueError):
    """A message comes from an octfl that speaks another protocol."""

    def __init__(self, protocol: int) -> None:
        self.protocol = protocol

    def describe(self, *, other: str, own: str) -> str:
        """The mismatch and its remedy, given words for the sender and for this end."""
        return (
            f"{other} speaks protocol {self.protocol}, and {own} speaks protocol {PROTOCOL} "
            "(upgrade both to the same version of octfl)"
        )


def _pack(record: Record, version: int) -> bytes:
    """A safetensors file that holds the record's arrays, and the rest as JSON. Nothing in it can run."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"A record cannot hold a {type(value).__name__}.")
        arrays[str(len(arrays))] = np.asarray(value, order="C")
        return {_ARRAY: len(arrays) - 1}

    text = json.dumps({"format": version, "record": record.model_dump()}, default=set_aside)
    return save(arrays | {"json": np.frombuffer(text.encode(), np.uint8)})


def _unpack(content: bytes) -> tuple[int, dict[str, Any]]:
    """The version and the fields of a packed record."""

    def put_back(fields: dict[str, Any]) -> object:
        return arrays[str(fields[_ARRAY])] if fields.keys() == {_ARRAY} else fields

    try:
        arrays = load(content)
        tree = json.loads(arrays["json"].tobytes(), object_hook=put_back)
        return int(tree["format"]), tree["record"]
    except (SafetensorError, KeyError, TypeError, OverflowError) as error:
        raise ValueError("not a record") from error


def encode(message: Record) -> bytes:
    """The bytes that either engine carries."""
    return _pack(message, PROTOCOL)


def decode(content: bytes, kind: type[RecordT]) -> RecordT:
    """Read a message. Raises ValueError if it is no record of that kind, or `OtherProtocol`."""
    protocol, fields = _unpack(content)
    if protocol != PROTOCOL:
        raise OtherProtocol(protocol)
    return kind.model_validate(fields)


def write_record(path: Path, record: Record, version: int, mode: int = 0o666) -> None:
    """Store a record under a format version, atomically."""
    write_atomic(path, _pack(record, version), mode)


def read_record(path: Path, kind: type[RecordT], newest: int) -> RecordT:
    """Read a stored record, upgraded to the format `newest`. Raises ValueError if it is not of that kind."""
    version, fields = _unpack(path.read_bytes())
    try:
        fields = upgraded(fields, version, newest, path)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("not a record of that kind") from error
    return kind.model_validate(fields)
