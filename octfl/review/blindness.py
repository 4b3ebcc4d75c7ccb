"""What a person may know of a scan. Every reply of the page is derived from `Knowledge`.

A blind person learns which scans are listed, in what order, and whether each still needs them. Nothing that they are
sent depends on a recorded label, on the class that the method names, or on another person's answer.
"""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import islice, product
from sqlite3 import Row
from typing import Any

from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.review.index import last_part, searchable
from octfl.review.items import read_grades
from octfl.review.messages import QueueRequest
from octfl.review.rules import Person

Json = dict[str, Any]
ItemRow = Row | Mapping[str, Any]
"""A row of the table `items`, with its `status` and the columns of its file."""
STATUSES = ("open", "waiting", "decided")
STATUS_INPUTS = ("outcome", "grader1", "grader2", "grades", "referrer")
"""The columns that `status_sql` reads."""
_LISTS_WITHOUT_KIND = ("any", "sample", "held_back")
_LABEL_COLUMNS = ("version", "outcome", "kind", "recorded", "proposed", "label", "confidence")
_MAX_SEARCHED_NAMES = 4096


def status_sql(person: Person) -> str:
    """Build the SQL for where an item stands for a person: `open` to them, `waiting` for others, or `decided`.

    Once an item has had a grade, a grader's status ignores decisions, since those depend on whether the grades agreed.
    """
    if person.is_one_of_two_graders:
        decided = ":me IN (grader1, grader2)"
        waiting = "grader2 NOT NULL OR (outcome NOT NULL AND grades IS NULL)"
    else:
        decided = "outcome NOT NULL"
        waiting = "grader2 IS NULL" if person.adjudicates else "referrer = :me"
    return f"CASE WHEN {decided} THEN 'decided' WHEN {waiting} THEN 'waiting' ELSE 'open' END"


def place(row: ItemRow) -> Json:
    """Return a scan's file, frame and patient. A path or a patient id often holds the class."""
    patient = json.loads(row["patient"])
    return {
        "file": json.loads(row["file"]),
        "frame": row["frame"],
        "patient": patient if isinstance(patient, str) else None,
    }


def _spellings(classes: Sequence[str]) -> list[str]:
    """List the classes' names, longest first, in each way that a file name may join their words."""
    words = [re.split(r"[ _-]+", searchable(name)) for name in classes]
    names = {*map(searchable, classes), *(joint.join(parts) for parts in words for joint in (" ", "_", "-", ""))}
    return sorted(filter(None, names), key=lambda name: (-len(name), name))


def _pattern(name: str) -> str:
    """Match a class's name. A number or a short name must stand apart, since many names hold it by chance."""
    if len(name) > 2 and not name.isdigit():
        return re.escape(name)
    alike = r"\d" if name.isdigit() else r"[^\W\d_]"
    return f"(?<!{alike}){re.escape(name)}(?!{alike})"


def _with_each_class(text: str, classes: Sequence[str]) -> list[str]:
    """List `text` with every choice of classes' names in place of those that it holds."""
    names = _spellings(classes)
    start, *rest = re.split("|".join(map(_pattern, names)), text) if names else [text]
    choices = islice(product(names, repeat=len(rest)), _MAX_SEARCHED_NAMES)
    return [start + "".join(name + after for name, after in zip(choice, rest, strict=True)) for choice in choices]


class Knowledge:
    """What one person may be told in one reply.

    Attributes:
        blind: Whether they are in blind mode, or are one of two graders, who have no choice.
        status: The SQL for an item's status.
        revealed: The scans, or for slices their cases, whose labels or names have been given out so far.
    """

    def __init__(self, person: Person, blind: bool) -> None:
        self.person = person
        self.blind = blind or person.is_one_of_two_graders
        self.status = status_sql(person)
        self.revealed: set[str] = set()

    def hides(self, row: ItemRow) -> bool:
        """Tell whether an item's labels are withheld: from a grader always, and in blind mode until one has decided."""
        if self.person.is_one_of_two_graders:
            return True
        return self.blind and fold(self.person.name) not in json.loads(row["deciders"] or "[]")

    def version(self, row: ItemRow) -> str:
        """Return a value that differs whenever what the person sees of the item does."""
        return f"{row['status']} {self._own_grade(row)}" if self.hides(row) else row["version"]

    def _own_grade(self, row: ItemRow) -> str | None:
        own = (grade for grade in read_grades(row["grades"]) if fold(grade.grader) == fold(self.person.name))
        return next((grade.standing for grade in own), None)

    def describe(self, row: ItemRow, *, hide: bool = False) -> Json:
        """Build what the person is sent of an item. With `hide`, no labels are sent even if they may know them."""
        known = {"scan": row["scan"], "status": row["status"], "slices": row["slices"], "version": self.version(row)}
        if hide or self.hides(row):
            return known | {"hidden": True, "picture": row["middle"], "grade": self._own_grade(row)}
        self.revealed.add(row["case_id"])
        return {
            **known,
            **{name: row[name] for name in _LABEL_COLUMNS},
            **place(row),
            "hidden": False,
            "picture": row["driver"],
            "disputed": row["grader2"] is not None and row["outcome"] is None,
            "referred": row["referrer"] is not None,
        }

    def require_sight(self, what: str) -> None:
        """Refuse a blind person something that gives labels away."""
        if self.blind:
            raise InputError(f"{what} would give the labels away, and this review is blind.")

    def queue_order(self, wanted: QueueRequest) -> str:
        """Check a filter, and return the SQL for its order. Items that tie come in the order of their random ids."""
        if wanted.pair or wanted.status not in (*STATUSES, "any") or wanted.kind not in _LISTS_WITHOUT_KIND:
            self.require_sight("That filter")
        if wanted.kind == "sample":
            return "draw"
        # A job that is under way goes on revising only the items that the graders have not settled.
        unranked = wanted.kind == "held_back" or (self.blind and wanted.status != "open")
        return "0.0" if unranked else "rank"

    @property
    def path_order(self) -> str:
        """The SQL for a scan's position in path order. A blind person gets none, since folders sort by class."""
        return "0.0" if self.blind else "place"

    def search(self, text: str, classes: Sequence[str]) -> tuple[str, str, Json]:
        """Return the SQL test for the files that a search finds, the SQL for their order, and the values for both.

        A blind search needs a whole patient id or file name. It ignores folders, and takes all classes' names as one.
        """
        text = searchable(text.strip())
        if self.blind:
            among = "IN (SELECT value FROM json_each(:names))"
            names = _with_each_class(last_part(text), classes)
            return f"(patient_name {among} OR file_name {among})", "0.0", {"names": json.dumps(names)}
        whole_patient_first = "1e9 * (instr(words, :text || char(10)) != 1)"
        return "instr(words, :text)", f"place + {whole_patient_first}", {"text": text}

    def id_starts(self, starts: Sequence[str], classes: Sequence[str]) -> list[str]:
        """Choose the beginnings of patient ids that may be sent. A blind person gets none that a class begins with."""
        withheld = {name[:2] for name in _spellings(classes)} if self.blind else set()
        return [start for start in starts if start not in withheld]

    @property
    def tally_columns(self) -> tuple[str, ...]:
        """The columns by which items are counted. A count by label would show, as it moved, one scan's label."""
        if self.blind:
            return ("status",)
        return "status", "kind", "recorded", "proposed", "outcome", "grade_count", "referred", "sendable"
