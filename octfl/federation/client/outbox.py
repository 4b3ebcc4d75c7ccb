"""The record of what a site has sent: `STATE/messages.jsonl`, and with `keep_messages` the messages themselves."""

import json
import re
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from octfl.federation.config import SiteConfig
from octfl.federation.privacy.gate import leaves
from octfl.federation.protocol.messages import Request, Response
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version


def _keep_message(config: SiteConfig, request: Request | None, message: bytes) -> Path | None:
    """Store a message before it leaves, if the site or the job asks for that. Returns its path from the state folder.

    A run's files sort by time, and a repeated step gets a new one.
    """
    if not (config.keep_messages or (request and request.settings.get("keep_messages") is True)):
        return None
    now = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
    if request:
        step = re.sub(r"[^\w.-]", "_", request.step, flags=re.ASCII)[:64]
        path = Path("outbox", request.run, f"{now}-round-{request.round}-{step}.safetensors")
    else:
        path = Path("outbox", f"{now}.safetensors")
    write_atomic(config.state / path, message, mode=0o600)
    return path


def log_message(config: SiteConfig, request: Request | None, response: Response, message: bytes) -> None:
    """Record the fields, shapes and size of `message`, which encodes `response`, before it leaves."""
    line = {
        "format": Version.MESSAGE_LOG,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        **(request.model_dump(include={"run", "round", "step"}) if request else {}),
        "bytes": len(message),
        "fields": {name: list(np.shape(value)) for name, value in leaves(response.model_dump())},
    }
    kept = _keep_message(config, request, message)
    if kept:
        line["kept"] = kept.as_posix()
    with (config.state / "messages.jsonl").open("a", encoding="utf-8") as out:
        out.write(json.dumps(line) + "\n")
