"""The unlabelled scans that a run asked a person to grade."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from octfl.audit.identity import read_index
from octfl.audit.ledger import Ledger, find_run
from octfl.audit.log import read_log, require_log

GRADING_RANK = "grading_rank"
"""The name of the score that marks a `suspect` entry as a request for grading. Rank 1 is the most useful."""


@dataclass(frozen=True)
class ScanToGrade:
    """A scan without a label. `scan` is its id, which `decide` takes."""

    rank: int
    file: str
    frame: int
    scan: str


def scans_to_grade(state: str | PathLike[str], *, run: str | None = None) -> list[ScanToGrade]:
    """List the undecided, unlabelled scans whose grading would help `concord-fast` most, best first.

    Args:
        state: The site's state folder.
        run: By default, the latest.
    """
    folder = Path(state)
    require_log(folder)
    ledger = Ledger(find_run(folder, run))
    ranks = {}
    for entry in read_log(folder):
        ledger.apply(entry)
        if entry["action"] == "suspect" and entry["run"] == ledger.run and GRADING_RANK in (entry["scores"] or {}):
            ranks[entry["scan"]] = int(entry["scores"][GRADING_RANK])
    index = read_index(folder)
    return [
        ScanToGrade(rank, index[scan].file, index[scan].frame, scan)
        for scan, rank in sorted(ranks.items(), key=lambda item: item[1])
        if scan in index and scan not in ledger.decisions and ledger.still_held(scan)
    ]
