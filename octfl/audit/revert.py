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
        self.ledger = Ledger(run)
        self._entry_of: dict[str, int] = {}
        self._case_of: dict[str, str] = {}

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        self.ledger.apply(entry)
        if entry["action"] == "edit" and entry["run"] == self.ledger.run:
            self._entry_of[entry["scan"]] = entry["seq"]
            self._case_of[entry["scan"]] = entry["detail"].get("case", entry["scan"])

    def standing(self, scans: set[str] | None, entry: int | None) -> dict[str, int]:
        """Select the standing edits of these `scans` or this `entry`, with their whole cases. None selects all.

        Returns each edit's entry number, by scan.
        """
        edits = {
            scan: self._entry_of[scan]
            for scan, finding in self.ledger.findings.items()
            if finding.action == "edit" and scan not in self.ledger.reverted
        }
        named = [scan for scan, number in edits.items() if entry in (None, number) and (scans is None or scan in scans)]
        cases = {self._case_of[scan] for scan in named}
        return {scan: number for scan, number in edits.items() if self._case_of[scan] in cases}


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
    edits = _Edits(run)
    ledger = edits.ledger

    def compose() -> Iterator[Draft]:
        for scan_id, number in edits.standing(scans, entry).items():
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

    logged = AuditLog(folder, site_name(folder), edits.apply).append(compose)
    if not logged and (entry is not None or scan is not None):
        what = f"Run {run} has no standing edit of '{scan}'" if entry is None else f"Edit {entry} no longer stands"
        raise InputError(f"{what}, so nothing was logged. 'octfl audit show --scan' prints a scan's history.")
    if not ledger.closed:
        log.warning("Run %s has not finished here. This counts from its next round, and it can edit other scans.", run)
    return Reverted(run, edits=len(logged), decided=sum(ledger.decided(str(draft.scan)) for draft in logged))
