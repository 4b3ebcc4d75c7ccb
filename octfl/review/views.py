"""The JSON that the page shows of one run: its queue, one case, and the overview."""

import json
from dataclasses import asdict
from sqlite3 import Row
from typing import Any

from octfl.audit.decisions import still_held
from octfl.audit.entries import Entry
from octfl.review.agreement import SAMPLE_SIZE, estimate
from octfl.review.index import ReviewIndex
from octfl.review.messages import QueueRequest

Json = dict[str, Any]
_PAGE, _SIBLINGS, _EXAMPLES, _HISTORY = 100, 8, 3, 50
_MOST_CLASSES_SHOWN = 8
_STATUSES = {"open": "outcome IS NULL", "decided": "outcome IS NOT NULL", "any": "1"}
_SAMPLE = f"FROM cases WHERE run = ?1 AND draw IS NOT NULL ORDER BY draw LIMIT {SAMPLE_SIZE}"
_WITH_FILES = "cases CROSS JOIN files USING (scan)"


class UnknownScan(Exception):
    """The run has no scan of this id."""


def _entry_json(entry: Entry) -> Json:
    names = ("seq", "time", "action", "actor", "run", "round", "old", "new", "reason")
    return {name: entry[name] for name in names} | {"blind": bool(entry["detail"].get("blind"))}


class RunView:
    """A view of an index that is synced for `run`. `blind` hides file names too, since they often hold the class."""

    def __init__(self, index: ReviewIndex, run: str, blind: bool) -> None:
        self._index, self._database, self.run, self._blind = index, index.database, run, blind

    def _queue_row(self, row: Row, hidden: bool | None = None) -> Json:
        shown = {name: row[name] for name in ("scan", "version", "outcome")}
        if hidden or (hidden is None and self._blind and row["outcome"] is None):
            return shown | {"hidden": True}
        names = ("kind", "recorded", "proposed", "label", "confidence", "frame")
        return shown | {name: row[name] for name in names} | {"file": json.loads(row["file"])}

    def row(self, scan: str) -> Row:
        """Look up a scan's case and file."""
        for row in self._database.rows(f"SELECT * FROM {_WITH_FILES} WHERE run = ? AND scan = ?", self.run, scan):
            return row
        raise UnknownScan

    def queue_rows(self, scans: list[str]) -> list[Json]:
        """Return the queue's rows for some scans."""
        query = f"SELECT * FROM {_WITH_FILES} WHERE run = ? AND scan IN (SELECT value FROM json_each(?))"
        return [self._queue_row(row) for row in self._database.rows(query, self.run, json.dumps(scans))]

    def queue(self, wanted: QueueRequest) -> Json:
        """Return a page of the scans that pass a filter. The sample comes in the order drawn, and the rest by rank."""
        order, tests = "rank", ["run = ?1", "kind IS NOT NULL", _STATUSES.get(wanted.status, "outcome = ?2")]
        if wanted.kind == "sample":
            order = "draw"
            tests.append(f"scan IN (SELECT scan {_SAMPLE})")
        elif wanted.kind != "any":
            tests.append("+kind = ?3")  # the plus keeps SQLite on the index that is in order of rank
        if wanted.pair:
            tests.append("kind != 'none' AND recorded IS ?4 AND proposed IS ?5")
        query = f"""SELECT * FROM {_WITH_FILES} WHERE {" AND ".join(tests)} AND ({order}, scan) > (?6, ?7)
            ORDER BY {order}, scan LIMIT {_PAGE + 1}"""
        values = (self.run, wanted.status, wanted.kind, *(wanted.pair or (None, None)), *wanted.after)
        rows = self._database.rows(query, *values)
        following = (rows[_PAGE - 1][order], rows[_PAGE - 1]["scan"]) if len(rows) > _PAGE else None
        return {"rows": [self._queue_row(row) for row in rows[:_PAGE]], "next": following}

    def _siblings(self, row: Row, hidden: bool) -> Json:
        """Find the patient's other scans that lie nearest to this one in path order."""
        query = "SELECT * FROM files CROSS JOIN cases USING (scan) WHERE patient = ? AND run = ? AND scan != ?"
        values = (row["patient"], self.run, row["scan"])
        nearest = self._database.rows(f"{query} ORDER BY abs(place - ?) LIMIT {_SIBLINGS}", *values, row["place"])
        return {
            "known": isinstance(json.loads(row["patient"]), str),
            "count": self._database.value(f"SELECT count(*) FROM ({query})", *values),
            "scans": [self._queue_row(other, hidden or None) for other in sorted(nearest, key=lambda r: r["place"])],
        }

    def _examples(self, label: str, patient: str, most: int) -> Json:
        """Find scans of a class that nobody has questioned, or else that a person confirmed; one for each patient."""
        query = """SELECT * FROM cases INDEXED BY examples CROSS JOIN files USING (scan)
            WHERE run = ? AND label = ? AND patient != ?"""
        by_patient: dict[str, Row] = {}
        for test in ("kind IS NULL", "outcome IS NOT NULL"):
            if len(by_patient) < most:
                for row in self._database.rows(f"{query} AND {test} LIMIT 30", self.run, label, patient):
                    by_patient.setdefault(row["patient"], row)
        return {"label": label, "scans": [self._queue_row(row, False) for row in list(by_patient.values())[:most]]}

    def case(self, scan: str) -> Json:
        """Return all that is shown beside one scan."""
        row, queue = self.row(scan), self._index.review_queue(self.run, [scan])
        case, ledger = queue.case(scan), queue.ledger
        assert case is not None
        hidden = self._blind and case.decision is None
        classes = list(ledger.classes.values())[:_MOST_CLASSES_SHOWN] if hidden else [case.recorded, case.proposed]
        shown = {
            "scan": scan,
            "version": case.version,
            "hidden": hidden,
            "held": still_held(ledger, scan),
            "siblings": self._siblings(row, hidden),
            "examples": [
                self._examples(label, row["patient"], 1 if hidden else _EXAMPLES)
                for label in dict.fromkeys(classes)
                if label
            ],
        }
        if hidden:
            return shown
        history, count = self._index.log_index.history(scan, _HISTORY)
        standing, patient = ledger.findings.get(scan), json.loads(row["patient"])
        return {
            **case.row(),
            **shown,
            "file": json.loads(row["file"]),
            "frame": row["frame"],
            "patient": patient if isinstance(patient, str) else None,
            "scores": case.scores,
            "finding": case.finding and _entry_json(case.finding),
            "decision": case.decision and _entry_json(case.decision),
            "stands": standing is not None and standing.label == case.proposed,
            "history": [_entry_json(entry) for entry in history],
            "earlier": count - len(history),
        }

    def overview(self) -> Json:
        """Return the run, the other runs, the number of scans of each sort, and the reviewers' agreement."""
        ledger = self._index.review_queue(self.run, []).ledger
        sorts = "kind, recorded, proposed, outcome"
        query = f"SELECT {sorts}, count(*) AS count FROM cases WHERE run = ? AND kind IS NOT NULL GROUP BY {sorts}"
        tally = [dict(row) for row in self._database.rows(query, self.run)]
        changes = sum(row["count"] for row in tally if row["kind"] in ("edit", "propose") and row["proposed"])
        sample = self._database.rows(f"SELECT {sorts}, 1 AS count {_SAMPLE}", self.run)
        return {
            "run": self.run,
            "runs": [dict(row) for row in self._database.rows("SELECT run, time, method FROM runs ORDER BY seq DESC")],
            "policy": ledger.policy,
            "closed": ledger.closed,
            "classes": list(ledger.classes.values()),
            "tally": tally,
            "sample": [dict(row) for row in sample],
            "agreement": asdict(estimate([row["outcome"] for row in sample], changes)),
        }
