"""A site's labels in order of doubt. Each run's list is in `STATE/runs/RUN/doubts.safetensors`, and never leaves."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from octfl.common.errors import InputError
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version, check_version

DOUBT_RANK = "doubt_rank"
"""The name of the score that holds a finding's place in the list. Rank 1 is the most doubtful scan or case."""
_QUEUED_PERCENT = 5
_FILE = "doubts.safetensors"
_Columns = dict[str, np.ndarray]


class Ranked(NamedTuple):
    """One scan's row in a stored list, with its classes by number."""

    scan: str
    label: int
    likely: int
    doubt: float


def case_ranks(doubt: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """Rank the cases by their highest doubt, from 1, and give each scan its case's rank. A NaN doubt gives NaN."""
    known = np.flatnonzero(~np.isnan(doubt))
    by_doubt = known[np.argsort(-doubt[known], kind="stable")]
    _, first_place, case_of = np.unique(cases[by_doubt], return_index=True, return_inverse=True)
    rank_of_case = first_place.argsort().argsort() + 1
    ranks = np.full(len(doubt), np.nan)
    ranks[by_doubt] = rank_of_case[case_of]
    return ranks


def queued(ranks: np.ndarray, decided: np.ndarray) -> np.ndarray:
    """Mark the scans for the review queue: 5% of the cases, from the top of the list, passing over decided ones."""
    count = math.ceil(np.nanmax(ranks, initial=0) * _QUEUED_PERCENT / 100)
    undecided = ~decided & ~np.isnan(ranks)
    return undecided & np.isin(ranks, np.unique(ranks[undecided])[:count])


def _write(path: Path, columns: _Columns) -> None:
    write_atomic(path, save(columns, metadata={"format": str(Version.DOUBTS)}), mode=0o600)


def _read(path: Path) -> _Columns:
    try:
        with safe_open(path, "np") as file:
            check_version((file.metadata() or {}).get("format"), Version.DOUBTS, path)
            return {name: file.get_tensor(name) for name in ("scans", "label", "likely", "doubt")}
    except SafetensorError:
        raise InputError(f"{path} is damaged. Delete it, and run the label check again.") from None


def write_doubts(
    state: Path, run: str, scans: Sequence[str], labels: np.ndarray, likely: np.ndarray, doubt: np.ndarray
) -> None:
    """Store a run's list, in the order given, replacing any earlier one. A scan takes 24 bytes."""
    columns: _Columns = {
        "scans": np.frombuffer(bytes.fromhex("".join(scans)), np.uint8).reshape(-1, 16),
        "label": labels.astype(np.int16),
        "likely": likely.astype(np.int16),
        "doubt": doubt.astype(np.float32),
    }
    _write(state / "runs" / run / _FILE, columns)


def _scan_ids(columns: _Columns) -> list[str]:
    return [row.tobytes().hex() for row in columns["scans"]]


def erase_doubts(state: Path, scans: Collection[str]) -> None:
    """Take some scans out of every run's list. A list that cannot be read is deleted."""
    for path in state.glob(f"runs/*/{_FILE}"):
        try:
            columns = _read(path)
        except InputError:
            path.unlink()
            continue
        kept = np.array([scan not in scans for scan in _scan_ids(columns)], dtype=bool)
        if not kept.all():
            _write(path, {name: column[kept] for name, column in columns.items()})


def read_doubts(state: Path, run: str | None) -> list[Ranked]:
    """Read a run's list, most doubtful first."""
    path = state / "runs" / str(run) / _FILE
    if not path.exists():
        cause = f"Run {run} has not ranked the labels" if run else "No run has opened"
        raise InputError(
            f"{cause} in {state}. Run 'octfl check', label-check, concord or concord-fast, or pick such a run "
            "with --run."
        )
    columns = _read(path)
    values = (columns[name].tolist() for name in ("label", "likely", "doubt"))
    return list(map(Ranked, _scan_ids(columns), *values))
