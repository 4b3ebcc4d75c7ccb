"""Typed records of plain values and arrays, and the one encoding that both engines and all checkpoints use."""

import json
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict
from safetensors import SafetensorError
from safetensors.numpy import load, save

from octfl.storage.versions import Version, check_version

_ARRAY = "$array"


class Record(BaseModel):
    """A request, a reply or a piece of state."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


class Empty(Record):
    """A request or reply with nothing in it."""


RecordT = TypeVar("RecordT", bound=Record)


def encode(record: Record, version: int = Version.MESSAGE) -> bytes:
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


def decode(content: bytes, kind: type[RecordT], where: object = "A message", newest: int = Version.MESSAGE) -> RecordT:
    """Read a record that `encode` wrote. Raises ValueError if `content` is not a record of that kind."""

    def put_back(fields: dict[str, Any]) -> object:
        return arrays[str(fields[_ARRAY])] if fields.keys() == {_ARRAY} else fields

    try:
        arrays = load(content)
        tree = json.loads(arrays["json"].tobytes(), object_hook=put_back)
        check_version(tree["format"], newest, where)
        return kind.model_validate(tree["record"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise ValueError("not a record") from error
