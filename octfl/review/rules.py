"""Who may do what to an item, and the entries that it makes."""

from dataclasses import dataclass, replace

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.entries import Draft
from octfl.audit.people import made_by
from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.review.accounts import Role
from octfl.review.items import Item, ReviewQueue


class EditConflict(Exception):
    """The item is no longer as the reviewer saw it."""


@dataclass(frozen=True)
class Person:
    """Whoever makes a request.

    Attributes:
        name: Empty for someone who only looks.
        role: None at a site without accounts.
        two_graders: Whether the site has every label graded twice.
    """

    name: str
    role: Role | None = None
    two_graders: bool = False

    @property
    def grades(self) -> bool:
        """Whether they are one of two graders, who is shown no label and nobody else's choice."""
        return self.two_graders and self.role == "grader"

    @property
    def adjudicates(self) -> bool:
        """Whether they settle two graders' disagreements."""
        return self.two_graders and self.role == "adjudicator"

    def can_undo(self, item: Item) -> bool:
        """Tell whether the last word on the item is theirs to take back."""
        agreed = item.decision is not None and "graders" in item.decision["detail"]
        if self.grades:
            return item.grade_by(self.name) is not None and (agreed or item.decision is None)
        return self.role != "reader" and item.decision is not None and not agreed and made_by(item.decision, self.name)

    def obstacle(self, item: Item) -> str | None:
        """Say why they cannot give the item a label, if they cannot."""
        if self.role == "reader":
            return "Your account is a reader's, which can look but not decide."
        if self.grades and item.grade_by(self.name):
            then = "Undo your grade to give another." if self.can_undo(item) else "It has been decided since."
            return f"You have graded this. {then}"
        if self.grades and (item.decision or len(item.grades) > 1):
            return "Others have dealt with this, so it needs no grade from you."
        if self.adjudicates and not item.decision and len(item.grades) < 2:
            return "Two graders must grade this first. It comes to you if they disagree."
        if self.adjudicates and item.grade_by(self.name):
            return "You were one of its graders, so another adjudicator must decide."
        if self.role == "grader" and item.decision and item.decision["detail"].get("role") == "adjudicator":
            return "An adjudicator has decided on this, and only an adjudicator can overrule that."
        return None


def _graded(queue: ReviewQueue, item: Item, given: ReviewerDecision) -> list[Draft]:
    """A grade, and if it is the same as the other grader's, the decision that follows from both."""
    if given.decision not in ("relabel", "exclude"):
        raise InputError("A grader chooses a class, or says that the scan is ungradable.")
    drafts = given.drafts(queue.ledger, queue.people, list(item.slices), item.case)
    grades = [replace(draft, action="grade") for draft in drafts]
    if not item.grades or fold(item.grades[0]["new"] or "") != fold(drafts[0].new or ""):
        return grades
    first, chosen = item.grades[0], drafts[0].new
    detail: dict[str, object] = {"graders": [first["actor"], given.by]} | ({"case": item.case} if item.case else {})
    if given.blind and first["detail"].get("blind"):
        detail["blind"] = True
    action = "keep" if chosen and chosen == item.recorded else given.decision
    both, reason = f"{first['actor']} and {given.by}", "Two graders agreed."
    return grades + [replace(draft, action=action, actor=both, reason=reason, detail=detail) for draft in drafts]


def _retracted(queue: ReviewQueue, item: Item, given: ReviewerDecision) -> list[Draft]:
    """The taking back of a grade, after that of any decision that rested on it."""
    undone = given.drafts(queue.ledger, queue.people, list(item.slices), item.case) if item.decision else []
    detail = {"role": given.role} | ({"case": item.case} if item.case else {})
    retraction = Draft("retract", given.by, "person", queue.run, reason=given.reason, detail=detail)
    return undone + [replace(retraction, scan=scan, image=image) for scan, image in item.slices.items()]


def drafts(queue: ReviewQueue, item: Item, person: Person, given: ReviewerDecision, version: str) -> list[Draft]:
    """Build the entries for what a person has chosen, having seen the item at `version`.

    Raises:
        EditConflict: A job or another person has logged something about the item since it was shown. A grader is
            shown nothing but the pixels, so two of them can work on one item at once.
        InputError: They may not do this.
    """
    if not person.grades and item.version != version:
        raise EditConflict
    if given.decision != "undo" or person.role == "reader":
        if obstacle := person.obstacle(item):
            raise InputError(obstacle)
    elif person.grades and not person.can_undo(item):
        raise InputError("There is no grade of yours to undo here, or it has been decided since.")
    elif item.decision and not person.can_undo(item):
        raise InputError(f"This was decided by {item.decision['actor']}, and you can undo only your own decisions.")
    if person.grades:
        return (_retracted if given.decision == "undo" else _graded)(queue, item, given)
    return given.drafts(queue.ledger, queue.people, list(item.slices), item.case)
