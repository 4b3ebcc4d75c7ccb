"""A site's labels in order of doubt. Each run's list is in `STATE/runs/RUN/doubts.safetensors`, and never leaves."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from octfl.audit.identity import read_index
from octfl.audit.ledger import find_run, replay
from octfl.audit.log import read_log, require_log
from octfl.audit.proposal import NO_LABEL
from octfl.common.errors import InputError
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version, check_version

DOUBT_RANK = "doubt_rank"
"""The name of the score that holds a finding's place in the list. Rank 1 is the most doubtful scan or case."""
_QUEUED_PERCENT = 5
_FILE = "doubts.safetensors"
_Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Suspect:
    """One scan's row in the list.

    Attributes:
        label: The label that the run judged: the recorded one, or a person's.
        likely_label: The likeliest other class.
        doubt: The estimated probability that `label` is wrong.
    """

    file: str
    frame: int
    label: str
    likely_label: str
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


def list_suspects(state: str | PathLike[str], *, run: str | None = None) -> list[Suspect]:
    """List a site's labels from most to least doubtful. The first 5% are in the review queue.

    The slices of an eye or volume with one label stand together. Scans that were held back, that the check could not
    judge, or that a later run found removed or replaced, are left out.

    Args:
        state: The site's state folder.
        run: A run that made the label check. By default, the latest run.
    """
    folder = Path(state)
    require_log(folder)
    run = find_run(folder, run)
    path = folder / "runs" / str(run) / _FILE
    if not path.exists():
        cause = f"Run {run} has not ranked the labels" if run else "No run has opened"
        raise InputError(
            f"{cause} in {folder}. Run 'octfl check', label-check, concord or concord-fast, or pick such a run "
            "with --run."
        )
    columns = _read(path)
    ledger = replay(read_log(folder), run)
    classes = list(ledger.classes.values())
    index = read_index(folder)

    def judged(scan: str, number: int) -> str:
        """Name a label in the site's own word, unless a person had changed it."""
        source = ledger.sources[scan].label or ""
        is_source = number == NO_LABEL or ledger.class_map.class_of(source) == classes[number]
        return source if is_source else classes[number]

    rows = zip(_scan_ids(columns), columns["label"], columns["likely"], columns["doubt"].tolist(), strict=True)
    return [
        Suspect(index[scan].file, index[scan].frame, judged(scan, label), classes[likely], round(doubt, 6))
        for scan, label, likely, doubt in rows
        if scan in index and ledger.still_held(scan)
    ]
