"""Who may do what to an item, and the entries that it makes."""

from dataclasses import dataclass, replace
from typing import Any

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.entries import Draft
from octfl.audit.reviewer_entries import is_agreement, made_by
from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.review.accounts import Role
from octfl.review.items import ASK, Item, ReviewQueue, answer
from octfl.review.messages import Choice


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

    def can_retract(self, item: Item) -> bool:
        """Tell whether they have a grade or a referral to take back.

        A grader always can, since a refusal after adjudication would tell them that the other grader disagreed.
        """
        if self.is_one_of_two_graders:
            return item.grade_by(self.name) is not None
        referral = item.pending_referral
        return referral is not None and made_by(referral, self.name) and not item.first_grades

    def can_undo(self, item: Item) -> bool:
        """Tell whether the item has a grade, a referral or a decision in force that is theirs to take back."""
        if self.role == "reader":
            return False
        if self.can_retract(item):
            return True
        if self.is_one_of_two_graders or item.decision is None:
            return False
        return made_by(item.decision, self.name) and not is_agreement(item.decision)

    def obstacle(self, item: Item) -> str | None:
        """Say why they cannot give the item a label, if they cannot."""
        if self.role == "reader":
            return "Your account is a reader's, which can look but not decide."
        if self.is_one_of_two_graders:
            if item.grade_by(self.name):
                return "You have graded this. Undo your grade to give another."
            if len(item.grades) > 1 or (item.outcome and not item.first_grades):
                return "Others have dealt with this, so it needs no grade from you."
            return None
        if self.adjudicates and not item.outcome and len(item.grades) < 2:
            return "Two graders must grade this first. It comes to you if they disagree."
        if self.adjudicates and item.grade_by(self.name):
            return "You were one of its graders, so another adjudicator must decide."
        if self.role == "grader" and item.decision and item.decision["detail"].get("role") == "adjudicator":
            return "An adjudicator has decided on this, and only an adjudicator can overrule that."
        return None


def _referral_drafts(queue: ReviewQueue, item: Item, given: ReviewerDecision, to: str) -> list[Draft]:
    drafts = queue.drafts(item, given)
    return [replace(draft, action="refer", new=draft.old, detail=draft.detail | {"to": to}) for draft in drafts]


def _grade_drafts(queue: ReviewQueue, item: Item, given: ReviewerDecision) -> list[Draft]:
    """Build a grade's entries, followed by those of a decision if it agrees with the other grader's."""
    drafts = queue.drafts(item, given)
    grades = [replace(draft, action="grade") for draft in drafts]
    if item.outcome or not item.grades:  # an adjudicator's decision outlasts any regrading
        return grades
    first = item.grades[0]
    chosen = answer(vars(drafts[0]))
    if chosen == ASK or fold(chosen) != fold(answer(first)):
        return grades
    detail = drafts[0].detail | {"graders": [first["actor"], given.by]}
    if not first["detail"].get("blind"):
        detail.pop("blind", None)
    action = "keep" if chosen == item.recorded else given.decision
    actor = f"{first['actor']} and {given.by}"
    agreed = [
        replace(draft, action=action, actor=actor, reason="Two graders agreed.", detail=detail) for draft in drafts
    ]
    return grades + agreed


def _undo_drafts(queue: ReviewQueue, item: Item, person: Person, given: ReviewerDecision) -> list[Draft]:
    """Build the entries that undo a decision, or that retract a referral or a grade with the agreement on it."""
    if not person.can_undo(item):
        if person.is_one_of_two_graders:
            raise InputError("There is no grade of yours to undo here.")
        if item.decision:
            raise InputError(f"This was decided by {item.decision['actor']}, and you can undo only your own decisions.")
    if not person.can_retract(item):
        return queue.drafts(item, given)
    ends_agreement = person.is_one_of_two_graders and item.decision and is_agreement(item.decision)
    undone = queue.drafts(item, given) if ends_agreement else []
    detail = {name: value for name, value in {**given.detail, "case": item.case}.items() if value}
    retraction = Draft("retract", given.by, "person", queue.run, reason=given.reason, detail=detail)
    return undone + [replace(retraction, scan=scan, image=image) for scan, image in item.slices.items()]


def drafts(queue: ReviewQueue, item: Item, person: Person, choice: Choice, detail: dict[str, Any]) -> list[Draft]:
    """Build the entries for what a person has chosen. `detail` goes into each of them.

    Raises:
        InputError: They may not do this.
    """
    detail = detail | {"role": person.role}

    def given(decision: Any, **more: object) -> ReviewerDecision:
        return ReviewerDecision(decision, person.name, choice.reason, choice.label, detail | more)

    if choice.decision == "undo" and person.role != "reader":
        return _undo_drafts(queue, item, person, given("undo"))
    if choice.decision == "send":
        if not person.adjudicates:
            raise InputError("Only an adjudicator can send a scan to the graders, at a site that requires two.")
        if not item.is_sendable:
            raise InputError("The graders have had this already.")
        return _referral_drafts(queue, item, given("exclude"), to="graders")
    obstacle = person.obstacle(item)
    if obstacle:
        raise InputError(obstacle)
    if choice.decision == "ask" and not person.is_one_of_two_graders:
        if person.adjudicates:
            raise InputError("An adjudicator has the last word. Leave the scan undecided until you have asked.")
        return _referral_drafts(queue, item, given("exclude"), to="colleague")
    names_no_class = choice.decision in ("other", "ask")
    decision = given("exclude", answer=choice.decision) if names_no_class else given(choice.decision)
    if person.is_one_of_two_graders:
        return _grade_drafts(queue, item, decision)
    return queue.drafts(item, decision)
