"""Reviewers' decisions, grades and referrals. The ledger needs only a scan's last decision, but a review needs more."""

from collections import defaultdict

from octfl.audit.entries import DECISIONS, Entry
from octfl.common.text import fold


def made_by(entry: Entry, name: str) -> bool:
    """Tell whether the entry is this person's, however they typed their name."""
    return fold(entry["actor"]) == fold(name)


def is_agreement(decision: Entry) -> bool:
    """Tell whether a decision was logged because two graders agreed."""
    return "graders" in decision["detail"]


class ReviewerEntries:
    """What people have logged about each scan, oldest first.

    Attributes:
        decisions: Those not undone. The last is in force, and undoing it restores the one before.
        grades: Those not retracted.
        first_grades: Each grader's first grade, even if it was retracted.
        referrals: The latest request that other people look at the scan, unless it was retracted.
    """

    def __init__(self) -> None:
        self.decisions: dict[str, list[Entry]] = defaultdict(list)
        self.grades: dict[str, list[Entry]] = defaultdict(list)
        self.first_grades: dict[str, list[Entry]] = defaultdict(list)
        self.referrals: dict[str, Entry] = {}

    def decided_apart_from_case(self, scan: str) -> bool:
        """Tell whether the decision in force was made on this scan alone."""
        decisions = self.decisions[scan]
        return bool(decisions) and "case" not in decisions[-1]["detail"]

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        action = entry["action"]
        scan = entry["scan"]
        if action in DECISIONS:
            self.decisions[scan].append(entry)
        elif action == "restore":
            restored = entry["detail"]["entry"]
            self.decisions[scan] = [decision for decision in self.decisions[scan] if decision["seq"] <= restored]
        elif action == "undo":
            self.decisions.pop(scan, None)
        elif action == "grade":
            self.grades[scan].append(entry)
            if not any(made_by(grade, entry["actor"]) for grade in self.first_grades[scan]):
                self.first_grades[scan].append(entry)
        elif action == "refer":
            self.referrals[scan] = entry
        elif action == "retract":
            self._retract(scan, entry["actor"])
        elif action == "import" and entry["detail"].get("pixels_changed"):
            for by_scan in (self.decisions, self.grades, self.first_grades, self.referrals):
                by_scan.pop(scan, None)

    def _retract(self, scan: str, name: str) -> None:
        """Take back a person's grade, or else their referral."""
        other_grades = [grade for grade in self.grades[scan] if not made_by(grade, name)]
        if len(other_grades) == len(self.grades[scan]):
            self.referrals.pop(scan, None)
            return
        self.grades[scan] = other_grades
        # An agreement that was overruled has now lost a grade, so no undo may restore it.
        decisions = self.decisions[scan]
        decisions[:-1] = [decision for decision in decisions[:-1] if not is_agreement(decision)]
