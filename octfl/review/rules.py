"""Who may do what to an item, and the entries that it makes."""

from dataclasses import dataclass, replace

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.entries import Draft
from octfl.audit.reviewer_entries import made_by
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
    def is_one_of_two_graders(self) -> bool:
        """Whether they are one of two graders, who is shown no label and nobody else's choice."""
        return self.two_graders and self.role == "grader"

    @property
    def adjudicates(self) -> bool:
        """Whether they settle two graders' disagreements."""
        return self.two_graders and self.role == "adjudicator"

    def can_undo(self, item: Item) -> bool:
        """Tell whether the item's latest grade or decision is theirs to take back."""
        agreed = item.decision is not None and "graders" in item.decision["detail"]
        if self.is_one_of_two_graders:
            return item.grade_by(self.name) is not None and (agreed or item.decision is None)
        if self.role == "reader" or item.decision is None or agreed:
            return False
        return made_by(item.decision, self.name)

    def obstacle(self, item: Item) -> str | None:
        """Say why they cannot give the item a label, if they cannot."""
        if self.role == "reader":
            return "Your account is a reader's, which can look but not decide."
        if self.is_one_of_two_graders and item.grade_by(self.name):
            then = "Undo your grade to give another." if self.can_undo(item) else "It has been decided since."
            return f"You have graded this. {then}"
        if self.is_one_of_two_graders and (item.decision or len(item.grades) > 1):
            return "Others have dealt with this, so it needs no grade from you."
        if self.adjudicates and not item.decision and len(item.grades) < 2:
            return "Two graders must grade this first. It comes to you if they disagree."
        if self.adjudicates and item.grade_by(self.name):
            return "You were one of its graders, so another adjudicator must decide."
        if self.role == "grader" and item.decision and item.decision["detail"].get("role") == "adjudicator":
            return "An adjudicator has decided on this, and only an adjudicator can overrule that."
        return None


def _grade_drafts(queue: ReviewQueue, item: Item, given: ReviewerDecision) -> list[Draft]:
    """Build a grade's entries, followed by those of a decision if it agrees with the other grader's."""
    if given.decision not in ("relabel", "exclude"):
        raise InputError("A grader chooses a class, or says that the scan is ungradable.")
    drafts = queue.drafts(item, given)
    grades = [replace(draft, action="grade") for draft in drafts]
    chosen = drafts[0].new
    if not item.grades or fold(item.grades[0]["new"] or "") != fold(chosen or ""):
        return grades
    first = item.grades[0]
    detail = {"graders": [first["actor"], given.by], **_case_detail(item)}
    if given.detail["blind"] and first["detail"].get("blind"):
        detail["blind"] = True
    action = "keep" if chosen and chosen == item.recorded else given.decision
    actor = f"{first['actor']} and {given.by}"
    agreed = [
        replace(draft, action=action, actor=actor, reason="Two graders agreed.", detail=detail) for draft in drafts
    ]
    return grades + agreed


def _case_detail(item: Item) -> dict[str, object]:
    return {"case": item.case} if item.case else {}


def _retraction_drafts(queue: ReviewQueue, item: Item, given: ReviewerDecision) -> list[Draft]:
    """Build the entries that undo any decision that rests on a grade, and then retract the grade."""
    undone = queue.drafts(item, given) if item.decision else []
    detail = {"role": given.detail["role"], **_case_detail(item)}
    retraction = Draft("retract", given.by, "person", queue.run, reason=given.reason, detail=detail)
    return undone + [replace(retraction, scan=scan, image=image) for scan, image in item.slices.items()]


def drafts(queue: ReviewQueue, item: Item, person: Person, given: ReviewerDecision, version: str) -> list[Draft]:
    """Build the entries for what a person has chosen, having seen the item at `version`.

    Raises:
        EditConflict: A job or another person has logged something about the item since it was shown. A grader is
            shown nothing but the pixels, so two of them can work on one item at once.
        InputError: They may not do this.
    """
    if not person.is_one_of_two_graders and item.version != version:
        raise EditConflict
    if given.decision != "undo" or person.role == "reader":
        obstacle = person.obstacle(item)
        if obstacle:
            raise InputError(obstacle)
    elif person.is_one_of_two_graders and not person.can_undo(item):
        raise InputError("There is no grade of yours to undo here, or it has been decided since.")
    elif item.decision and not person.can_undo(item):
        raise InputError(f"This was decided by {item.decision['actor']}, and you can undo only your own decisions.")
    if not person.is_one_of_two_graders:
        return queue.drafts(item, given)
    if given.decision == "undo":
        return _retraction_drafts(queue, item, given)
    return _grade_drafts(queue, item, given)
