"""Reviewers' decisions and grades. The ledger needs only a scan's last decision, but an undo needs earlier ones."""

from collections import defaultdict

from octfl.audit.entries import DECISIONS, Entry
from octfl.common.text import fold


def made_by(entry: Entry, name: str) -> bool:
    """Tell whether the entry is this person's, however they typed their name."""
    return fold(entry["actor"]) == fold(name)


class ReviewerEntries:
    """Each scan's decisions and grades that have not been taken back, oldest first.

    The last decision is in force. It overrules another person's, which an undo restores, and replaces its author's own.
    """

    def __init__(self) -> None:
        self.decisions: dict[str, list[Entry]] = defaultdict(list)
        self.grades: dict[str, list[Entry]] = defaultdict(list)

    def decided_apart_from_case(self, scan: str) -> bool:
        """Tell whether the decision in force was made on this scan alone."""
        decisions = self.decisions[scan]
        return bool(decisions) and "case" not in decisions[-1]["detail"]

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        action = entry["action"]
        scan = entry["scan"]
        if action in DECISIONS:
            earlier = self.decisions[scan]
            if earlier and made_by(earlier[-1], entry["actor"]):
                earlier.pop()
            earlier.append(entry)
        elif action == "restore":
            del self.decisions[scan][-1:]
        elif action == "undo":
            self.decisions.pop(scan, None)
        elif action == "grade":
            self.grades[scan].append(entry)
        elif action == "retract":
            self.grades[scan] = [grade for grade in self.grades[scan] if not made_by(grade, entry["actor"])]
        elif action == "import" and entry["detail"].get("pixels_changed"):
            self.decisions.pop(scan, None)
            self.grades.pop(scan, None)
