"""`octfl audit revert`: a person takes a run's edits out of force, by new entries."""

from collections.abc import Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from octfl.audit.entries import DECISIONS, Draft, Entry
from octfl.audit.identity import site_name
from octfl.audit.ledger import Ledger, find_run
from octfl.audit.log import AuditLog, read_log
from octfl.audit.selection import find_scans
from octfl.common.errors import InputError
from octfl.common.progress import log


@dataclass(frozen=True)
class Reverted:
    """The number of `edits` of `run` that were reverted. On `decided` of them, a decision still sets the label."""

    run: str
    edits: int
    decided: int


class _Edits:
    """A run's ledger, the entry behind each of its edits, and the case that the edit is part of."""

    def __init__(self, run: str) -> None:
        self.ledger, self.numbers = Ledger(run), dict[str, int]()
        self.cases: dict[str, str] = {}

    def apply(self, entry: Entry) -> None:
        self.ledger.apply(entry)
        if entry["action"] == "edit" and entry["run"] == self.ledger.run:
            self.numbers[entry["scan"]] = entry["seq"]
            self.cases[entry["scan"]] = entry["detail"].get("case", entry["scan"])

    def standing(self) -> dict[str, int]:
        found, reverted = self.ledger.findings, self.ledger.reverted
        return {scan: self.numbers[scan] for scan in found if found[scan].action == "edit" and scan not in reverted}


def _run_of_edit(state: Path, number: int) -> str:
    entry = next((entry for entry in read_log(state) if entry["seq"] == number), None)
    if entry is None:
        raise InputError(f"The log in {state} has no entry {number}. 'octfl audit show' prints their numbers.")
    if entry["action"] in DECISIONS:
        raise InputError(f"Entry {number} is a person's decision. Take it back with 'octfl labels decide ... undo'.")
    if entry["action"] != "edit":
        raise InputError(f"Entry {number} has the action '{entry['action']}'. Only an 'edit' can be reverted.")
    return entry["run"]


def revert_edits(
    state: str | PathLike[str],
    *,
    by: str,
    reason: str,
    run: str | None = None,
    scan: str | None = None,
    entry: int | None = None,
) -> Reverted:
    """Undo one of a method's edits, or all of a run's. For the rest of that run it can only propose for those scans.

    Unlike a decision, this says nothing of which label is right, and later runs are not bound by it. The edit of a
    case is undone whole, whichever of its slices is named.

    Args:
        state: The site's state folder.
        by: The name of the person who reverts.
        reason: Why. It is stored in the log, so name no patient.
        run: Given alone, all of this run's edits are reverted.
        scan: Only this scan's edit, in `run` or else the latest run: its id, or a file's path for all of its frames.
        entry: Only the edit that has this number in the log. It is refused if the edit no longer stands.
    """
    if not by.strip() or not reason.strip():
        raise InputError("Reverting needs a person's name and a reason. Give both --by and --reason.")
    if (entry is None) == (run is None and scan is None):
        raise InputError("Say what to revert: either --entry N, or --scan SCAN, or --run ID for all of a run's edits.")
    folder = Path(state)
    run = find_run(folder, run) if entry is None else _run_of_edit(folder, entry)
    if run is None:
        raise InputError(f"The log in {state} has no run yet, so there is no edit to revert.")
    scans = None if scan is None else set(find_scans(folder, scan))
    edits, chosen = _Edits(run), dict[str, int]()
    ledger = edits.ledger

    def compose() -> Iterator[Draft]:
        standing = edits.standing()
        named = {edits.cases[i] for i, n in standing.items() if entry in (None, n) and (scans is None or i in scans)}
        for scan_id, number in standing.items():
            if edits.cases[scan_id] in named:
                chosen[scan_id] = number
                yield Draft(
                    "revert",
                    by.strip(),
                    "person",
                    run,
                    scan=scan_id,
                    image=ledger.sources[scan_id].image,
                    old=ledger.label(scan_id),
                    new=ledger.given(scan_id),
                    reason=reason,
                    detail={"edit": number},
                )

    AuditLog(folder, site_name(folder), edits.apply).append(compose)
    if not chosen and (entry is not None or scan is not None):
        what = f"Run {run} has no standing edit of '{scan}'" if entry is None else f"Edit {entry} no longer stands"
        raise InputError(f"{what}, so nothing was logged. 'octfl audit show --scan' prints a scan's history.")
    if not ledger.closed:
        log.warning("Run %s has not finished here. This counts from its next round, and it can edit other scans.", run)
    return Reverted(run, len(chosen), sum(map(ledger.decided, chosen)))
