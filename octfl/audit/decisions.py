"""A person's decision on a label. It outranks every method and outlives runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Literal

from octfl.audit.entries import DECISIONS, Draft, Entry
from octfl.audit.identity import read_cases, site_name
from octfl.audit.ledger import Ledger, find_run
from octfl.audit.log import AuditLog
from octfl.audit.reviewer_entries import ReviewerEntries
from octfl.audit.selection import find_scans
from octfl.common.errors import InputError
from octfl.common.text import fold, suggest

Decision = Literal["accept", "keep", "relabel", "exclude", "undo"]


def _new_label(ledger: Ledger, scan: str, decision: Decision, label: str | None) -> str | None:
    """Work out the label that a decision gives the scan, or refuse the decision."""
    if decision == "accept":
        if scan not in ledger.findings:
            raise InputError("The run proposes nothing for this scan. Use relabel to choose a class yourself.")
        if ledger.policy == "never":
            raise InputError("The run was under 'label_edits: never'. Use relabel to choose the class yourself.")
        proposed = ledger.findings[scan].label
        if fold(label or "") != fold(proposed or ""):  # a running job may have changed it since the person looked
            raise InputError(f"The run now proposes {proposed} for this scan. To accept that, pass it as --label.")
        return proposed
    if decision == "relabel":
        if not label or fold(label) not in ledger.classes:
            cause = f"The run has no class '{label}'." if label else "Give the new class with --label."
            raise InputError(f"{cause} {suggest(label or '', ledger.classes.values())}")
        return ledger.classes[fold(label)]
    if decision == "undo":
        if scan not in ledger.decisions:
            raise InputError("Nobody has decided on this scan. Use keep to overrule a method's edit.")
        undone = ledger.copy()
        del undone.decisions[scan]
        return undone.label(scan)
    return ledger.sources[scan].label if decision == "keep" else None


@dataclass(frozen=True)
class ReviewerDecision:
    """A decision as a person gives it.

    Attributes:
        detail: What the review page adds to the entry's `detail`. Empty values are left out.
    """

    decision: Decision
    by: str
    reason: str
    label: str | None = None
    detail: Mapping[str, object] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.decision not in (*DECISIONS, "undo"):
            raise InputError(f"'{self.decision}' is not a decision. {suggest(self.decision, (*DECISIONS, 'undo'))}")
        if not self.by.strip() or not self.reason.strip():
            raise InputError("A decision needs a person's name and a reason. Give both --by and --reason.")
        if self.label is not None and self.decision not in ("accept", "relabel"):
            raise InputError(f"--label goes with accept or relabel, not with {self.decision}. Drop it.")

    def drafts(self, ledger: Ledger, reviews: ReviewerEntries, scans: Sequence[str], case: str | None) -> list[Draft]:
        """Build the entry for one scan, or for each slice of a `case`. `ledger` and `reviews` must be up to date."""
        held = [scan for scan in scans if ledger.still_held(scan)]
        if not held:
            raise InputError("This scan was removed or replaced after that run. Decide on a later run's scans.")
        return [self._draft(ledger, reviews, scan, case) for scan in held]

    def _draft(self, ledger: Ledger, reviews: ReviewerEntries, scan: str, case: str | None) -> Draft:
        detail = {**self.detail, "case": case}
        draft = Draft(
            self.decision,
            self.by.strip(),
            "person",
            ledger.run,
            scan=scan,
            image=ledger.imported[scan].image,
            old=ledger.label(scan),
            new=_new_label(ledger, scan, self.decision, self.label),
            reason=self.reason,
            detail={name: value for name, value in detail.items() if value},
        )
        if self.decision != "undo" or len(reviews.decisions[scan]) < 2:
            return draft
        earlier = reviews.decisions[scan][-2]  # the decision that the undone one had overruled
        restored = {"entry": earlier["seq"], "action": earlier["action"], "by": earlier["actor"]}
        return replace(draft, action="restore", new=earlier["new"], detail=draft.detail | restored)


def _whole_case(state: Path, name: str, named: Sequence[str], reviews: ReviewerEntries) -> tuple[list[str], str]:
    """Find the case that the `named` scans are in, and its slices, less any that a person has decided on apart."""
    for case, slices in read_cases(state).items():
        if named[0] in slices and set(named) <= set(slices):
            together = [scan for scan in slices if not reviews.decided_apart_from_case(scan)]
            return together or slices, case
    raise InputError(f"'{name}' fits {len(named)} scans. Give one id, as 'octfl audit show' prints them.")


def decide(
    state: str | PathLike[str],
    scan: str,
    decision: Decision,
    *,
    by: str,
    reason: str,
    label: str | None = None,
    run: str | None = None,
) -> str | None:
    """Log a decision on one scan or case, and return its label from now on. A running job uses it from its next round.

    Args:
        state: The site's state folder.
        scan: The scan's id, or the relative path of a file that holds one scan. The path of a volume or folder whose
            slices got their label together means that whole case.
        decision: `accept` the run's proposal of `label`, `keep` the source label, `relabel` it as `label`,
            `exclude` the scan, or `undo` the standing decision. One that it had overruled then stands again.
        by: The name of the person who decides.
        reason: Why. It is stored in the log, so name no patient.
        run: The run whose proposal is meant. By default, the latest.
    """
    given = ReviewerDecision(decision, by, reason, label)
    folder = Path(state)
    ledger = Ledger(find_run(folder, run))
    reviews = ReviewerEntries()
    named = find_scans(folder, scan, folders=True)

    def on_entry(entry: Entry) -> None:
        ledger.apply(entry)
        reviews.apply(entry)

    def compose() -> list[Draft]:
        found = [i for i in named if i in ledger.imported] or named  # a name can pass from a scan that is gone
        if len(found) == 1:
            return given.drafts(ledger, reviews, found, case=None)
        slices, case = _whole_case(folder, scan, found, reviews)
        return given.drafts(ledger, reviews, slices, case)

    logged = AuditLog(folder, site_name(folder), on_entry).append(compose)
    return ledger.label(str(logged[0].scan))
