"""The side files of soft targets, `STATE/targets/HASH.safetensors`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save

from octfl.audit.entries import sha256
from octfl.audit.log import BrokenLog
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version


def _path(state: Path, file_hash: str) -> Path:
    return state / "targets" / f"{file_hash}.safetensors"


def write_targets(state: Path, scans: Sequence[str], targets: np.ndarray) -> str:
    """Store one row for each scan id, and return the file's hash."""
    ids = np.frombuffer(bytes.fromhex("".join(scans)), np.uint8).reshape(-1, 16)
    arrays: dict[str, np.ndarray] = {"targets": np.ascontiguousarray(targets, dtype=np.float32), "scans": ids}
    content = save(arrays, metadata={"format": str(Version.SOFT_TARGETS)})
    file_hash = sha256(content)
    write_atomic(_path(state, file_hash), content)
    return file_hash


def read_targets(state: Path, file_hash: str) -> np.ndarray:
    """Read the soft targets, of shape (N, C), whose hash the log holds."""
    path = _path(state, file_hash)
    content = path.read_bytes() if path.exists() else b""
    if sha256(content) != file_hash:
        raise BrokenLog(f"{path} is missing or does not match the hash in the log. Restore it.")
    return load(content)["targets"]
