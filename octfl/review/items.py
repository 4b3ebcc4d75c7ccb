"""The items of a run's review queue: single scans, and cases whose slices stand or fall together.

The labels come from the ledger; this adds what a review needs.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.doubts import DOUBT_RANK
from octfl.audit.entries import DECISIONS, FINDINGS, Draft, Entry, sha256
from octfl.audit.grading import GRADING_RANK
from octfl.audit.ledger import Ledger
from octfl.audit.reviewer_entries import ReviewerEntries, is_agreement, made_by
from octfl.common.text import fold

_TIERS = {"edit": 0, "propose": 2, "suspect": 4, "grade": 8, "unlabelled": 10, "none": 12}
"""The rank at which each kind of item starts. The gap at 6 is for suspects that name no other class."""
_REFERRED_RANK = -0.5
_COLUMNS = (
    *("run", "version", "kind", "recorded", "proposed", "label", "outcome", "rank", "draw"),
    *("driver", "middle", "example", "settled_by"),
)
UNGRADABLE = "(ungradable)"
OTHER = "(other pathology)"
ASK = "(ask a colleague)"
NOT_CLASSES = (UNGRADABLE, OTHER, ASK)


def answer(entry: Entry) -> str:
    """Return the class that a grade or decision names, or else one of `NOT_CLASSES`."""
    return entry["new"] or {"other": OTHER, "ask": ASK}.get(entry["detail"].get("answer"), UNGRADABLE)


class Grade(NamedTuple):
    """One grader's answers for an item: the `first`, whether that was `blind`, and the one `standing`, if any."""

    grader: str
    first: str
    blind: bool
    standing: str | None


def read_grades(column: str | None) -> list[Grade]:
    """Decode the column `grades` of the table `items`."""
    return [Grade(*values) for values in json.loads(column or "[]")]


@dataclass(frozen=True)
class Item:
    """One scan or case in one run.

    Attributes:
        slices: The scans' ids in slice order, with their pixel hashes. The first names the item.
        case: The id of the case that they belong to, if they are decided as one.
        version: Differs after any entry that concerns the item in this run.
        recorded: The source label, as the run's class if it stands for just one.
        label: The label in force, likewise.
        finding: The method's standing entry, or else the one that a person decided on, since a method
            withdraws a proposal once it is accepted.
        decisions: People's entries that were not undone. The last is in force.
        grades: The standing entries of up to two graders.
        first_grades: Each grader's first entry, even if it was retracted.
        referral: A person's request that others look at the item.
        in_case: Whether it is a case or one of a case's slices.
        reverted: Whether a person has taken back the method's edit, which leaves it a proposal.
    """

    run: str
    slices: dict[str, str]
    case: str | None
    version: str
    recorded: str | None
    label: str | None
    finding: Entry | None
    decisions: list[Entry]
    grades: list[Entry]
    first_grades: list[Entry]
    referral: Entry | None
    in_case: bool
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
    def decision(self) -> Entry | None:
        """The decision in force."""
        return self.decisions[-1] if self.decisions else None

    @property
    def pending_referral(self) -> Entry | None:
        """The referral, unless a later decision has answered it."""
        if self.referral and self.decision and self.decision["seq"] > self.referral["seq"]:
            return None
        return self.referral

    @property
    def is_sendable(self) -> bool:
        """Whether no grader has had the item yet."""
        return not self.first_grades and self.pending_referral is None

    @property
    def graded_in_another_run(self) -> bool:
        """Whether two graders have had it under another run.

        This run's finding then depends on whether they agreed, so it must not decide where the item is listed.
        """
        return sum(grade["run"] != self.run for grade in self.first_grades) > 1

    @property
    def kind(self) -> str | None:
        """The finding's action; `none` if only people have dealt with the item; None if nobody has.

        For a scan without a label, a proposal is `unlabelled`, and a suspect is worth a `grade`.
        """
        if self.finding is None:
            return "none" if self.decision or self.first_grades or self.referral else None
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
        """The decision's effect, whichever key or command made it. None while the item awaits a decision."""
        if self.decision is None or self.pending_referral:
            return None
        if answer(self.decision) == OTHER:
            return "other"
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

        Items that a person has referred come before all those. Scans worth grading, and those from the list of doubts,
        keep the method's own order.
        """
        if self.referral or self.graded_in_another_run:
            return _REFERRED_RANK
        scores = self.scores
        if self.kind in ("propose", "suspect") and DOUBT_RANK in scores:
            return _TIERS["propose"] + 1 - 1 / (1 + abs(scores[DOUBT_RANK]))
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
        if self.kind not in ("edit", "propose") or self.proposed is None or self.graded_in_another_run:
            return None
        return int(sha256(f"{self.run} {self.scan}".encode())[:12], 16)

    @property
    def example(self) -> int | None:
        """Its rank as an example of its label: 0 if a person confirmed that, 1 if nobody doubts it, and else None.

        Most slices of a diseased eye can look healthy, so a case needs a slice in which the method saw that class.
        """
        if self.outcome is None:
            return 1 if self.kind is None and not self.in_case else None
        has_telling_slice = self.finding and "driver" in self.finding["detail"] and self.proposed == self.label
        return 0 if self.case is None or has_telling_slice else None

    @property
    def settled_by(self) -> str | None:
        """How the decision came about: by two graders' `agreement`, by `adjudication`, or by one `reviewer`."""
        if self.decision is None:
            return None
        if is_agreement(self.decision):
            return "agreement"
        return "adjudication" if self.decision["detail"].get("role") == "adjudicator" else "reviewer"

    def grade_by(self, name: str) -> Entry | None:
        """Return a grader's standing grade."""
        return next((grade for grade in self.grades if made_by(grade, name)), None)

    def _grade(self, first: Entry) -> Grade:
        standing = self.grade_by(first["actor"])
        standing_answer = answer(standing) if standing else None
        return Grade(first["actor"], answer(first), bool(first["detail"].get("blind")), standing_answer)

    def row(self) -> dict[str, Any]:
        """Return the item as the `items` table holds it."""
        decision = self.decision
        detail = decision["detail"] if decision else {}
        referral = self.pending_referral
        grader1, grader2, *_ = [*(fold(grade["actor"]) for grade in self.grades), None, None]
        return {name: getattr(self, name) for name in _COLUMNS} | {
            "scan": self.scan,
            "item": self.scan,
            "image": self.slices[self.scan],
            "slices": len(self.slices),
            "confidence": self.scores.get("confidence"),
            "blind": bool(detail.get("blind")),
            "in_sample": bool(detail.get("sample")),
            "decision": decision and answer(decision),
            "decided_by": decision and decision["actor"],
            "deciders": decision and json.dumps([fold(entry["actor"]) for entry in self.decisions]),
            "referrer": referral and fold(referral["actor"]),
            "grader1": grader1,
            "grader2": grader2,
            "grades": json.dumps(list(map(self._grade, self.first_grades))) if self.first_grades else None,
        }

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

    def _in_run_terms(self, label: str | None) -> str | None:
        return self.ledger.class_map.class_of(label) or label

    def _single(self, scan: str, in_case: bool) -> Item:
        ledger = self.ledger
        finding = self._findings[scan] if scan in ledger.findings else None
        decisions = []
        if scan in ledger.decisions:
            decisions = list(self.reviews.decisions[scan])
            finding = self._findings_decided_on.get(scan, finding)
        return Item(
            run=self.run,
            slices={scan: ledger.sources[scan].image},
            case=None,
            version=self._version([scan]),
            recorded=self._in_run_terms(ledger.sources[scan].label),
            label=self._in_run_terms(ledger.label(scan)),
            finding=finding,
            decisions=decisions,
            grades=list(self.reviews.grades.get(scan, [])),
            first_grades=list(self.reviews.first_grades.get(scan, [])),
            referral=self.reviews.referrals.get(scan),
            in_case=in_case,
            reverted=scan in ledger.reverted,
        )

    def _version(self, scans: Iterable[str]) -> str:
        latest = max((self._latest_entry[scan] for scan in scans), key=lambda entry: entry["seq"])
        return latest["hash"][:16]

    def items(self, scans: Sequence[str]) -> list[Item]:
        """Return the items that the run has among `scans`, which are one scan, or one case's slices in order.

        A slice stands alone if a method or a person has dealt with it apart from its case.
        """
        found = [self._single(scan, in_case=len(scans) > 1) for scan in scans if scan in self.ledger.sources]
        if len(scans) == 1:
            return found
        alone = []
        alike = defaultdict(list)
        for item in found:
            entries = list(filter(None, [item.finding, item.decision, item.referral, *item.first_grades, *item.grades]))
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
