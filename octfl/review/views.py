"""The JSON that the page shows one person of one run: its queue, a search, and one item."""

import json
from sqlite3 import Row
from typing import Any

from octfl.audit.entries import Entry
from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.review.agreement import SAMPLE_SIZE
from octfl.review.index import ReviewIndex, searchable
from octfl.review.items import Item
from octfl.review.messages import QueueRequest
from octfl.review.rules import Person

Json = dict[str, Any]
SAMPLE = f"FROM items WHERE run = :run AND draw IS NOT NULL ORDER BY draw LIMIT {SAMPLE_SIZE}"
_PAGE_SIZE = 100
_MAX_SIBLINGS = 8
_EXAMPLES_PER_CLASS = 3
_MAX_HISTORY = 50
_MAX_CLASSES_SHOWN = 8
_WITH_FILES = "items CROSS JOIN files USING (scan)"
# The column `words` holds a patient's id, a newline and a file's path.
_BY_PATIENT = "instr(words, :text) < instr(words, char(10))"
_BY_WHOLE_NAME = "substr(words, -1 - length(:text)) IN ('/' || :text, char(10) || :text)"


class UnknownScan(Exception):
    """The run has no scan of this id."""


def status_sql(person: Person) -> str:
    """Build the SQL for where an item stands for a person: `open` to them, `waiting` for others, or `decided`."""
    if person.is_one_of_two_graders:
        tests = "WHEN :me IN (grader1, grader2) THEN 'decided' WHEN coalesce(outcome, grader2) NOT NULL THEN 'waiting'"
    elif person.adjudicates:
        tests = "WHEN outcome NOT NULL THEN 'decided' WHEN grader2 IS NULL THEN 'waiting'"
    else:
        tests = "WHEN outcome NOT NULL THEN 'decided'"
    return f"CASE {tests} WHEN kind NOT NULL THEN 'open' END"


def _pick(row: Row | Entry, *names: str) -> Json:
    return {name: row[name] for name in names}


def _entry_json(entry: Entry) -> Json:
    detail = entry["detail"]
    return {
        **_pick(entry, "seq", "time", "action", "actor", "run", "round", "old", "new", "reason"),
        "blind": bool(detail.get("blind")),
        "role": detail.get("role"),
        "restores": detail.get("by"),
        "agreed": "graders" in detail,
    }


def _place(row: Row) -> Json:
    patient = json.loads(row["patient"])
    return {
        "file": json.loads(row["file"]),
        "frame": row["frame"],
        "patient": patient if isinstance(patient, str) else None,
    }


class RunView:
    """A view of an index that is synced for `run`. `blind` hides file names too, since they often hold the class.

    Attributes:
        revealed: The scans, or for slices their cases, whose labels or names have been given out so far.
    """

    def __init__(self, index: ReviewIndex, run: str, person: Person, blind: bool) -> None:
        self._index = index
        self.run = run
        self.person = person
        self.blind = blind or person.is_one_of_two_graders
        self._columns = f"*, {status_sql(person)} AS status"
        self.revealed: set[str] = set()

    def select(self, query: str, **values: object) -> list[Row]:
        """Run a query in which `:run` and `:me` are the run and the person."""
        return self._index.database.rows(query, run=self.run, me=fold(self.person.name), **values)

    def _hides(self, row: Row) -> bool:
        return self.person.is_one_of_two_graders or (self.blind and row["outcome"] is None)

    def _own_grade(self, row: Row) -> str | None:
        for number in (1, 2):
            if row[f"grader{number}"] == fold(self.person.name):
                return row[f"grade{number}"]
        return None

    def _queue_row(self, row: Row, hidden: bool | None = None) -> Json:
        """Build an item's row of the queue. Unless `hidden` is given, the view's blindness decides what it shows."""
        shown = _pick(row, "scan", "version", "outcome", "status", "slices")
        if self.person.is_one_of_two_graders:  # even a change of version would reveal the other grader's work
            grade = self._own_grade(row)
            shown |= {"outcome": None, "grade": grade, "version": f"{row['status']} {grade}"}
        if hidden is None:
            hidden = self._hides(row)
        if hidden:
            return shown | {"hidden": True, "picture": row["middle"]}
        self.revealed.add(row["case_id"])
        return {
            **shown,
            **_pick(row, "kind", "recorded", "proposed", "label", "confidence"),
            **_place(row),
            "picture": row["driver"],
            "disputed": row["grader2"] is not None and row["outcome"] is None and not self.person.is_one_of_two_graders,
        }

    def row(self, scan: str) -> Row:
        """Look up a scan's row and file."""
        rows = self.select(f"SELECT {self._columns} FROM {_WITH_FILES} WHERE run = :run AND scan = :scan", scan=scan)
        if not rows:
            raise UnknownScan
        return rows[0]

    def item_row(self, scan: str) -> Row:
        """Look up the row of the item that holds a scan."""
        return self.row(self.row(scan)["item"])

    def queue_rows(self, scans: list[str]) -> list[Json]:
        """Return the queue's rows for some items."""
        among = "scan IN (SELECT value FROM json_each(:scans))"
        query = f"SELECT {self._columns} FROM {_WITH_FILES} WHERE run = :run AND {among} AND slices"
        return [self._queue_row(row) for row in self.select(query, scans=json.dumps(scans))]

    def _page(self, wanted: QueueRequest, order: str, tests: list[str], **values: object) -> tuple[list[Row], Json]:
        query = f"""SELECT {self._columns}, {order} AS position FROM {_WITH_FILES}
            WHERE run = :run AND {" AND ".join(tests)} AND ({order}, scan) > (:position, :scan)
            ORDER BY {order}, scan LIMIT {_PAGE_SIZE + 1}"""
        position, scan = wanted.after
        rows = self.select(query, position=position, scan=scan, **values)
        if len(rows) <= _PAGE_SIZE:
            return rows, {"next": None}
        last = rows[_PAGE_SIZE - 1]
        return rows[:_PAGE_SIZE], {"next": (last["position"], last["scan"])}

    def _search(self, wanted: QueueRequest) -> Json:
        """Find items by patient or file, a whole patient id first. Their names are given even in blind mode.

        A path often holds the class, so one of two graders is sent none, and can match only a whole file name.
        """
        text = searchable(wanted.search.strip())
        grader = self.person.is_one_of_two_graders
        test = f"instr(words, :text) AND ({_BY_PATIENT} OR {_BY_WHOLE_NAME})" if grader else "instr(words, :text)"
        matches = f"FROM files CROSS JOIN items USING (scan) WHERE {test} AND run = :run"
        whole_patient_first = "1e9 * (instr(words, :text || char(10)) != 1)"
        order = whole_patient_first if grader else f"place + {whole_patient_first}"
        rows, page = self._page(wanted, order, [f"scan IN (SELECT item {matches})"], text=text)
        count = self.select(f"SELECT count(DISTINCT item) {matches}", text=text)[0][0]
        if grader:
            found = [self._queue_row(row) | {"patient": _place(row)["patient"]} for row in rows]
        else:
            found = [self._queue_row(row) | _place(row) for row in rows]
            self.revealed |= {row["case_id"] for row in rows}
        return page | {"rows": found, "count": count}

    def queue(self, wanted: QueueRequest) -> Json:
        """Return a page of the items that pass a filter. The sample comes in the order drawn, and the rest by rank."""
        if wanted.search.strip():
            return self._search(wanted)
        order = "rank"
        tests = ["kind IS NOT NULL"]
        by_outcome = wanted.status not in ("open", "waiting", "decided", "any")
        if (wanted.pair and self.blind) or (by_outcome and self.person.is_one_of_two_graders):
            raise InputError("That filter would give the labels away, and this review is blind. Clear it.")
        if wanted.status != "any":
            tests.append(f"{'outcome' if by_outcome else status_sql(self.person)} = :status")
        if wanted.kind == "sample":
            order = "draw"
            tests.append(f"scan IN (SELECT scan {SAMPLE})")
        elif wanted.kind != "any":
            tests.append("+kind = :kind")  # the plus keeps SQLite on the index that is in order of rank
        if wanted.pair:
            tests.append("kind != 'none' AND recorded IS :recorded AND proposed IS :proposed")
        recorded, proposed = wanted.pair or (None, None)
        values = {"status": wanted.status, "kind": wanted.kind, "recorded": recorded, "proposed": proposed}
        rows, page = self._page(wanted, order, tests, **values)
        return page | {"rows": [self._queue_row(row) for row in rows]}

    def _siblings(self, row: Row, hidden: bool) -> Json:
        """Find the patient's other items that lie nearest to this one in path order."""
        query = f"""SELECT {self._columns} FROM files CROSS JOIN items USING (scan)
            WHERE patient = :patient AND run = :run AND scan != :scan AND slices"""
        values = _pick(row, "patient", "scan", "place")
        nearest = self.select(f"{query} ORDER BY abs(place - :place) LIMIT {_MAX_SIBLINGS}", **values)
        return {
            "known": isinstance(json.loads(row["patient"]), str),
            "count": self.select(f"SELECT count(*) FROM ({query})", **values)[0][0],
            "scans": [self._queue_row(other, hidden or None) for other in sorted(nearest, key=lambda r: r["place"])],
        }

    def _examples(self, label: str, patient: str, most: int) -> Json:
        """Find scans of a class that nobody has questioned, or else that a person confirmed; one for each patient."""
        query = f"""SELECT {self._columns} FROM items INDEXED BY examples CROSS JOIN files USING (scan)
            WHERE run = :run AND label = :label AND patient != :patient"""
        by_patient: dict[str, Row] = {}
        for test in ("kind IS NULL", "outcome IS NOT NULL AND grader1 IS NULL"):
            if len(by_patient) < most:
                for row in self.select(f"{query} AND {test} LIMIT 30", label=label, patient=patient):
                    by_patient.setdefault(row["patient"], row)
        return {
            "label": label,
            "scans": [self._queue_row(row, hidden=False) for row in list(by_patient.values())[:most]],
        }

    def _evidence_and_history(self, item: Item) -> Json:
        history, count = self._index.log_index.history(item.scan, _MAX_HISTORY)
        return {
            "scores": item.scores,
            "finding": item.finding and _entry_json(item.finding),
            "decision": item.decision and _entry_json(item.decision),
            "grades": [_entry_json(grade) for grade in item.grades],
            "history": [_entry_json(entry) for entry in history],
            "earlier": count - len(history),
        }

    def item(self, scan: str) -> Json:
        """Return all that is shown beside the item that holds a scan."""
        row = self.item_row(scan)
        scans = self._index.slices(row["case_id"])
        queue = self._index.review_queue(self.run, scans)
        item = queue.item(row["scan"], scans)
        ledger = queue.ledger
        hidden = self._hides(row)
        classes = list(ledger.classes.values())[:_MAX_CLASSES_SHOWN] if hidden else [item.recorded, item.proposed]
        shown = self._queue_row(row) | {
            "hidden": hidden,
            "pictures": list(item.slices),
            "held": any(ledger.still_held(part) for part in item.slices),
            "obstacle": self.person.obstacle(item),
            "mine": self.person.can_undo(item),
            "siblings": self._siblings(row, hidden),
            "examples": [
                self._examples(label, row["patient"], 1 if hidden else _EXAMPLES_PER_CLASS)
                for label in dict.fromkeys(classes)
                if label
            ],
        }
        if hidden:
            return shown
        standing = ledger.findings.get(item.scan)
        files = self.select("SELECT * FROM files WHERE case_id = :case", case=row["case_id"])
        return {
            **shown,
            **self._evidence_and_history(item),
            "places": {file["scan"]: _place(file) for file in files if file["scan"] in item.slices},
            "stands": standing is not None and standing.label == item.proposed,
        }
