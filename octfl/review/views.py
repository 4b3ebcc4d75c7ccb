"""The JSON that the page shows one person of one run: its queue, a search, and one item."""

import json
from sqlite3 import Row

from octfl.audit.entries import Entry
from octfl.audit.ledger import Ledger
from octfl.audit.reviewer_entries import is_agreement
from octfl.common.text import fold
from octfl.review.agreement import SAMPLE_SIZE
from octfl.review.blindness import STATUS_INPUTS, STATUSES, ItemRow, Json, Knowledge, place
from octfl.review.index import ReviewIndex
from octfl.review.items import Item, answer
from octfl.review.messages import QueueRequest
from octfl.review.rules import Person

SAMPLE = f"FROM items WHERE run = :run AND draw IS NOT NULL ORDER BY draw LIMIT {SAMPLE_SIZE}"
HELD_BACK = "FROM files INDEXED BY held_back CROSS JOIN items USING (scan) WHERE held_back AND run = :run AND slices"
WITH_FILES = "items CROSS JOIN files USING (scan)"
_PAGE_SIZE = 100
_MAX_SIBLINGS = 8
_EXAMPLES_PER_CLASS = 3
_EXAMPLE_CANDIDATES = 60
_MAX_HISTORY = 50
_LISTS = {
    "any": "kind IS NOT NULL",
    "sample": f"scan IN (SELECT scan {SAMPLE})",
    "held_back": "slices AND scan IN (SELECT scan FROM files WHERE held_back)",
    "referred": "kind IS NOT NULL AND referrer IS NOT NULL",
}
_LIST_OF_ONE_KIND = "kind IS NOT NULL AND +kind = :kind"  # the plus keeps SQLite on the index that is in order of rank


class UnknownScan(Exception):
    """The run has no scan of this id."""


def _pick(row: Row | Entry, *names: str) -> Json:
    return {name: row[name] for name in names}


def _entry_json(entry: Entry) -> Json:
    detail = entry["detail"]
    return {
        **_pick(entry, "seq", "time", "action", "actor", "run", "round", "old", "new", "reason"),
        "answer": answer(entry),
        "blind": bool(detail.get("blind")),
        "role": detail.get("role"),
        "restores": detail.get("by"),
        "to": detail.get("to"),
        "agreed": is_agreement(entry),
    }


class RunView:
    """A view of an index that is synced for `run`. Its `knowledge` decides what the person is sent."""

    def __init__(self, index: ReviewIndex, run: str, person: Person, blind: bool) -> None:
        self._index = index
        self.run = run
        self.person = person
        self.knowledge = Knowledge(person, blind)
        self._columns = f"*, {self.knowledge.status} AS status"

    def select(self, query: str, **values: object) -> list[Row]:
        """Run a query in which `:run` is the run, and `:me` by default the person."""
        return self._index.database.rows(query, **{"run": self.run, "me": fold(self.person.name), **values})

    def ledger(self) -> Ledger:
        """Return the run's ledger without any scan, for its policy and classes."""
        return self._index.review_queue(self.run, []).ledger

    def row(self, scan: str) -> Row:
        """Look up a scan's row and file."""
        rows = self.select(f"SELECT {self._columns} FROM {WITH_FILES} WHERE run = :run AND scan = :scan", scan=scan)
        if not rows:
            raise UnknownScan
        return rows[0]

    def item_row(self, scan: str) -> Row:
        """Look up the row of the item that holds a scan."""
        return self.row(self.row(scan)["item"])

    def updated_row(self, row: Row, item: Item) -> ItemRow:
        """Return an item's row as it will be once the index has caught up with `item`."""
        updated = dict(row) | item.row()
        inputs = {name: updated[name] for name in STATUS_INPUTS}
        as_table = ", ".join(f":{name} AS {name}" for name in inputs)
        ((status,),) = self.select(f"SELECT {self.knowledge.status} FROM (SELECT {as_table})", **inputs)
        return updated | {"status": status}

    def queue_rows(self, scans: list[str]) -> list[Json]:
        """Return the queue's rows for some items."""
        among = "scan IN (SELECT value FROM json_each(:scans))"
        query = f"SELECT {self._columns} FROM {WITH_FILES} WHERE run = :run AND {among} AND slices"
        return [self.knowledge.describe(row) for row in self.select(query, scans=json.dumps(scans))]

    def _page(self, wanted: QueueRequest, order: str, tests: list[str], **values: object) -> Json:
        query = f"""SELECT {self._columns}, {order} AS position FROM {WITH_FILES}
            WHERE run = :run AND {" AND ".join(tests)} AND ({order}, scan) > (:position, :scan)
            ORDER BY {order}, scan LIMIT {_PAGE_SIZE + 1}"""
        position, scan = wanted.after
        rows = self.select(query, position=position, scan=scan, **values)
        page: Json = {"rows": [self.knowledge.describe(row) for row in rows[:_PAGE_SIZE]], "next": None}
        if len(rows) > _PAGE_SIZE:
            last = rows[_PAGE_SIZE - 1]
            page["next"] = last["position"], last["scan"]
        return page

    def _label_names(self) -> list[str]:
        ledger = self.ledger()
        return [*ledger.classes.values(), *ledger.class_map.setting]

    def id_starts(self) -> list[str]:
        """List how the site's patient ids begin, by which the page tells a slowly typed id from a decision."""
        return self.knowledge.id_starts(self._index.id_starts(), self._label_names())

    def _search(self, wanted: QueueRequest) -> Json:
        """Find items by patient or file. Where only some of a case's slices match, the first of them is `found`."""
        test, order, values = self.knowledge.search(wanted.search, self._label_names())
        matches = f"FROM files CROSS JOIN items USING (scan) WHERE {test} AND run = :run"
        page = self._page(wanted, order, [f"scan IN (SELECT item {matches})"], **values)
        in_case = "case_id = (SELECT case_id FROM files WHERE scan = :item) AND item = :item"
        for row in page["rows"]:
            if row["slices"] > 1:
                slices = self.select(f"SELECT scan {matches} AND {in_case} ORDER BY slice", item=row["scan"], **values)
                row["found"] = slices[0]["scan"] if len(slices) < row["slices"] else None
        return page | {"count": self.select(f"SELECT count(DISTINCT item) {matches}", **values)[0][0]}

    def queue(self, wanted: QueueRequest) -> Json:
        """Return a page of the items that a search finds, or that pass a filter."""
        if wanted.search.strip():
            return self._search(wanted)
        order = self.knowledge.queue_order(wanted)
        tests = [_LISTS.get(wanted.kind, _LIST_OF_ONE_KIND)]
        if wanted.status != "any":
            tests.append(f"{self.knowledge.status if wanted.status in STATUSES else 'outcome'} = :status")
        if wanted.pair:
            tests.append("kind != 'none' AND recorded IS :recorded AND proposed IS :proposed")
        recorded, proposed = wanted.pair or (None, None)
        values = {"status": wanted.status, "kind": wanted.kind, "recorded": recorded, "proposed": proposed}
        return self._page(wanted, order, tests, **values)

    def _siblings(self, row: Row) -> Json:
        """Find the patient's other items that lie nearest to this one in path order."""
        position = self.knowledge.path_order
        query = f"""SELECT {self._columns}, {position} AS position FROM files CROSS JOIN items USING (scan)
            WHERE patient = :patient AND run = :run AND scan != :scan AND slices"""
        values = _pick(row, "patient", "scan")
        distance = f"abs(position - (SELECT {position} FROM files WHERE scan = :scan))"
        nearest = f"{query} ORDER BY {distance}, scan LIMIT {_MAX_SIBLINGS}"
        others = self.select(f"SELECT * FROM ({nearest}) ORDER BY position, scan", **values)
        return {
            "known": place(row)["patient"] is not None,
            "count": self.select(f"SELECT count(*) FROM ({query})", **values)[0][0],
            "scans": [self.knowledge.describe(other, hide=self.knowledge.hides(row)) for other in others],
        }

    def _examples(self, label: str, patient: str) -> Json:
        """Find scans of a class, one for each patient, with those that a person has confirmed first."""
        query = f"""SELECT {self._columns} FROM items INDEXED BY examples CROSS JOIN files USING (scan)
            WHERE run = :run AND label = :label AND example IS NOT NULL AND patient != :patient AND NOT held_back
            ORDER BY example LIMIT {_EXAMPLE_CANDIDATES}"""
        by_patient: dict[str, Row] = {}
        for row in self.select(query, label=label, patient=patient):
            by_patient.setdefault(row["patient"], row)
        chosen = list(by_patient.values())[:_EXAMPLES_PER_CLASS]
        return {"label": label, "scans": list(map(self.knowledge.describe, chosen))}

    def _evidence_and_history(self, item: Item) -> Json:
        history, count = self._index.log_index.history(item.scan, _MAX_HISTORY)
        return {
            "scores": item.scores,
            "finding": item.finding and _entry_json(item.finding),
            "decision": item.decision and _entry_json(item.decision),
            "referral": item.pending_referral and _entry_json(item.pending_referral),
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
        shown = self.knowledge.describe(row) | {
            **json.loads(row["about"]),
            "pictures": list(item.slices),
            "held": any(ledger.still_held(part) for part in item.slices),
            "held_back": bool(row["held_back"]),
            "obstacle": self.person.obstacle(item),
            "sendable": self.person.adjudicates and item.is_sendable,
            "retractable": self.person.can_retract(item),
            "mine": self.person.can_undo(item),
            "siblings": self._siblings(row),
            "examples": [],
        }
        if shown["hidden"]:
            return shown
        if not self.knowledge.blind:  # an example is another scan with its label
            classes = dict.fromkeys([item.recorded, item.proposed])
            shown["examples"] = [self._examples(label, row["patient"]) for label in classes if label]
        standing = ledger.findings.get(item.scan)
        files = self.select("SELECT * FROM files WHERE case_id = :case", case=row["case_id"])
        return {
            **shown,
            **self._evidence_and_history(item),
            "places": {file["scan"]: place(file) for file in files if file["scan"] in item.slices},
            "stands": standing is not None and standing.label == item.proposed,
        }
