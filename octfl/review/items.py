"""The items of a run's review queue: single scans, and cases whose slices stand or fall together.

The labels come from the ledger; this adds what a review needs.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.entries import DECISIONS, FINDINGS, Draft, Entry, sha256
from octfl.audit.grading import GRADING_RANK
from octfl.audit.ledger import Ledger
from octfl.audit.reviewer_entries import ReviewerEntries, made_by
from octfl.common.text import fold

_TIERS = {"edit": 0, "propose": 2, "suspect": 4, "grade": 8, "unlabelled": 10, "none": 12}
"""The rank at which each kind of item starts. The gap at 6 is for suspects that name no other class."""
_COLUMNS = ("run", "version", "kind", "recorded", "proposed", "label", "outcome", "rank", "draw", "driver", "middle")


@dataclass(frozen=True)
class Item:
    """One scan or case in one run.

    Attributes:
        slices: The scans' ids in slice order, with their pixel hashes. The first names the item.
        case: The id of the case that they belong to, if they are decided as one.
        version: Differs after any entry that concerns the item in this run.
        recorded: The source label.
        label: The label in force.
        finding: The method's standing entry, or else the one that a person decided on, since a method
            withdraws a proposal once it is accepted.
        decision: A person's standing entry.
        grades: The standing entries of up to two graders.
        reverted: Whether a person has taken back the method's edit, which leaves it a proposal.
    """

    run: str
    slices: dict[str, str]
    case: str | None
    version: str
    recorded: str | None
    label: str | None
    finding: Entry | None
    decision: Entry | None
    grades: list[Entry]
    reverted: bool

    @property
    def scan(self) -> str:
        """The item's id, which is its first slice's."""
        return next(iter(self.slices))

    @property
    def middle(self) -> str:
        """The middle slice."""
        return list(self.slices)[len(self.slices) // 2]

    @property
    def driver(self) -> str:
        """The slice that drove the finding, or else the middle one."""
        named = self.finding["detail"].get("driver") if self.finding else None
        return named if named in self.slices else self.middle

    @property
    def kind(self) -> str | None:
        """The finding's action; `none` if only people have dealt with the item; None if nobody has.

        For a scan without a label, a proposal is `unlabelled`, and a suspect is worth a `grade`.
        """
        if self.finding is None:
            return "none" if self.decision or self.grades else None
        action = self.finding["action"]
        if action == "edit" and self.reverted:
            action = "propose"
        if self.recorded:
            return action
        return {"propose": "unlabelled", "suspect": "grade"}.get(action, action)

    @property
    def proposed(self) -> str | None:
        """The class that the method names. None if it withholds the label, or has found nothing."""
        return self.finding["new"] if self.finding else None

    @property
    def scores(self) -> dict[str, float]:
        """The finding's scores."""
        if not self.finding or not self.finding["scores"]:
            return {}
        return {name: float(value) for name, value in self.finding["scores"].items()}

    @property
    def outcome(self) -> str | None:
        """The decision's effect, whichever key or command made it."""
        if self.decision is None:
            return None
        action = self.decision["action"]
        chosen = fold(self.decision["new"] or "")
        if (action == "keep" and self.label == self.recorded) or (chosen and chosen == fold(self.recorded or "")):
            return "kept"
        agrees = chosen == fold(self.proposed or "") if self.finding else action == "accept"
        if agrees and action != "exclude":
            return "accepted"
        return "relabelled" if chosen else "excluded"

    @property
    def rank(self) -> float:
        """The queue's sort key: the edits that training already uses, least sure first; then the rest, surest first.

        Scans worth grading come in the method's own order.
        """
        scores = self.scores
        if self.kind == "grade" and GRADING_RANK in scores:
            return _TIERS["grade"] + 1 - 1 / (1 + abs(scores[GRADING_RANK]))
        margin = scores.get("alignment", 0) - scores.get("alignment_recorded", 0)
        confidence = scores.get("confidence", (1 + margin) / 2)
        confidence = min(max(confidence, 0), 1)
        tier = _TIERS[self.kind or "none"]
        if self.kind == "suspect" and self.proposed == self.recorded:
            tier += 2
        return tier + (confidence if self.kind == "edit" else 1 - confidence)

    @property
    def draw(self) -> int | None:
        """The position of a change of class in a random order that is fixed for the run. None for other items."""
        if self.kind not in ("edit", "propose") or self.proposed is None:
            return None
        return int(sha256(f"{self.run} {self.scan}".encode())[:12], 16)

    def grade_by(self, name: str) -> Entry | None:
        """Return a grader's standing grade."""
        return next((grade for grade in self.grades if made_by(grade, name)), None)

    def row(self) -> dict[str, Any]:
        """Return the item as the `items` table holds it."""
        row = {name: getattr(self, name) for name in _COLUMNS} | {
            "scan": self.scan,
            "item": self.scan,
            "image": self.slices[self.scan],
            "slices": len(self.slices),
            "confidence": self.scores.get("confidence"),
            "blind": bool(self.decision and self.decision["detail"].get("blind")),
        }
        row |= dict.fromkeys(("grader1", "grade1", "grader2", "grade2"))
        for number, grade in enumerate(self.grades[:2], 1):
            row[f"grader{number}"] = fold(grade["actor"])
            row[f"grade{number}"] = grade["new"]
        return row

    def rows(self) -> list[dict[str, Any]]:
        """Return its row, and for each further slice one that only points to it."""
        first = self.row()
        pointer = dict.fromkeys(first) | {"run": self.run, "item": self.scan, "slices": 0}
        others = [pointer | {"scan": scan, "image": image} for scan, image in self.slices.items() if scan != self.scan]
        return [first, *others]


class ReviewQueue:
    """The items of one run's queue, replayed from the log. It may be given just some scans' entries."""

    def __init__(self, run: str, entries: Iterable[Entry]) -> None:
        self.run = run
        self.ledger = Ledger(run)
        self.reviews = ReviewerEntries()
        self._latest_entry: dict[str, Entry] = {}
        self._findings: dict[str, Entry] = {}
        self._findings_decided_on: dict[str, Entry] = {}
        self._deciders: set[tuple[str, str]] = set()
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        action = entry["action"]
        scan = entry["scan"]
        if action in DECISIONS:
            self._deciders.add((scan, fold(entry["actor"])))
            if scan in self.ledger.findings:
                self._findings_decided_on[scan] = self._findings[scan]
        elif action == "undo":
            self._findings_decided_on.pop(scan, None)
        elif action in FINDINGS:
            self._findings[scan] = entry
        self._latest_entry[scan] = entry
        self.ledger.apply(entry)
        self.reviews.apply(entry)

    def drafts(self, item: Item, given: ReviewerDecision) -> list[Draft]:
        """Build the entries of a decision on each of the item's slices."""
        return given.drafts(self.ledger, self.reviews, list(item.slices), item.case)

    def ever_decided(self, scan: str, name: str) -> bool:
        """Tell whether a person has decided on the scan, even if that was undone."""
        return (scan, fold(name)) in self._deciders

    def _single(self, scan: str) -> Item:
        ledger = self.ledger
        finding = self._findings[scan] if scan in ledger.findings else None
        decision = None
        if scan in ledger.decisions:
            decision = self.reviews.decisions[scan][-1]
            finding = self._findings_decided_on.get(scan, finding)
        return Item(
            run=self.run,
            slices={scan: ledger.sources[scan].image},
            case=None,
            version=self._version([scan]),
            recorded=ledger.sources[scan].label,
            label=ledger.label(scan),
            finding=finding,
            decision=decision,
            grades=list(self.reviews.grades.get(scan, [])),
            reverted=scan in ledger.reverted,
        )

    def _version(self, scans: Iterable[str]) -> str:
        latest = max((self._latest_entry[scan] for scan in scans), key=lambda entry: entry["seq"])
        return latest["hash"][:16]

    def items(self, scans: Sequence[str]) -> list[Item]:
        """Return the items that the run has among `scans`, which are one scan, or one case's slices in order.

        A slice stands alone if a method or a person has dealt with it apart from its case.
        """
        found = [self._single(scan) for scan in scans if scan in self.ledger.sources]
        if len(scans) == 1:
            return found
        alone = []
        alike = defaultdict(list)
        for item in found:
            entries = [entry for entry in (item.finding, item.decision, *item.grades) if entry]
            if all("case" in entry["detail"] for entry in entries):
                history = [(entry["action"], entry["actor"], entry["new"]) for entry in entries]
                alike[item.recorded, item.reverted, *history].append(item)
            else:
                alone.append(item)
        return alone + [self._joined(group, scans[0]) for group in alike.values()]

    def _joined(self, group: Sequence[Item], case: str) -> Item:
        slices = {item.scan: item.slices[item.scan] for item in group}
        return replace(group[0], slices=slices, case=case, version=self._version(slices))

    def item(self, scan: str, scans: Sequence[str]) -> Item:
        """Return the one of those `items` that holds `scan`."""
        return next(item for item in self.items(scans) if scan in item.slices)
