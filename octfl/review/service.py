"""The service behind one site's review page, shared by every open tab."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.entries import Draft, Entry, Head
from octfl.audit.identity import recorded_source, site_name
from octfl.audit.log import AuditLog, require_log
from octfl.common.errors import InputError, OctflError
from octfl.review import heatmaps, pictures, rules
from octfl.review.accounts import Team, read_team
from octfl.review.index import Busy, ReviewIndex
from octfl.review.items import ReviewQueue
from octfl.review.log_index import Outdated
from octfl.review.messages import DecisionRequest, PollRequest, ViewRequest
from octfl.review.overview import overview
from octfl.review.rules import Person
from octfl.review.shown import ShownLabels
from octfl.review.views import Json, RunView

AnswerT = TypeVar("AnswerT")
_SECONDS_PRESENT, _RECEIPTS_KEPT = 20, 10_000


class ReviewService:
    """The handler of the page's requests. Decisions are checked against the log itself, under its lock."""

    def __init__(self, state: Path, data: Path | None, model: Path | None = None) -> None:
        require_log(state)
        self._state, self._site, self._data = state, site_name(state), pictures.data_folder(state, data)
        self._model, self._shown = model and heatmaps.given_model(model), ShownLabels(state)
        self.index = ReviewIndex(state)
        self._tabs: dict[str, tuple[str | None, float]] = {}
        self._tabs_lock, self._deciding = threading.Lock(), threading.Lock()
        self._overviews: tuple[tuple[Head, Any], dict[tuple[str, Person], Json]] = (Head(), None), {}
        self._receipts: dict[str, bool] = {}

    def close(self) -> None:
        """Stop indexing, and close the files."""
        self.index.close()
        self._shown.close()

    def team(self) -> Team:
        """Return the accounts as they are now, so that a change needs no restart."""
        return read_team(self._state)

    def show(self, asked: ViewRequest, person: Person, build: Callable[[RunView], AnswerT]) -> AnswerT:
        """Build an answer from the run as the log now has it, and note whose labels the person sees in it."""
        view = RunView(self.index, self.index.sync(asked.run), person, asked.blind)
        answer = build(view)
        self._shown.add(person.name, asked.tab, view.revealed)
        return answer

    def overview(self, view: RunView) -> Json:
        """Return the run's overview, which is counted again only when the log or the site's files have changed."""
        now, (then, known) = (self.index.log_index.position()[0], self.index.database.note("files")), self._overviews
        if now != then:
            self._overviews = now, (known := {})
        if (key := (view.run, view.person)) not in known:
            ledger, names = self.index.review_queue(view.run, []).ledger, [a.name for a in self.team().accounts]
            known[key] = overview(view, ledger, names) | {"site": self._site, "two_graders": view.person.two_graders}
        return known[key]

    def item(self, scan: str, tab: str, view: RunView) -> Json:
        """Return an item, and if its labels are hidden, whether the person has `seen` them before."""
        shown = view.item(scan)
        return shown | {"seen": shown["hidden"] and self._shown.has(view.person.name, tab, view.row(scan)["case_id"])}

    def _original(self, row: sqlite3.Row) -> pictures.Original:
        file, crop = json.loads(row["file"]), recorded_source(self._state)[1]
        return pictures.original(self._data, file, row["frame"], row["image"], crop)

    def picture(self, run: str, scan: str, *, small: bool = False) -> bytes:
        """Return a scan as PNG."""
        return pictures.png(self._original(RunView(self.index, run, Person(""), blind=False).row(scan)), small)

    def heatmap(self, scan: str, view: RunView) -> tuple[bytes, Json]:
        """Return a scan's heat map as PNG, with the class that it is for and the model's own answer."""
        if view.blind:
            raise InputError("The heat map shows what the model thinks, so it is not given in a blind review.")
        row, model = view.row(scan), self._model or heatmaps.run_model(self._state, view.run)
        view.revealed.add(row["case_id"])
        proposed = view.row(row["item"])["proposed"]
        picture, label, answer = heatmaps.heatmap(model, *pictures.pixels(self._original(row)), proposed)
        return pictures.encoded(picture), {"label": label, "answer": answer}

    def news(self, asked: PollRequest, view: RunView) -> Json:
        """Return the rows that a tab asks about, and the items that other tabs have open, which it should skip.

        Two graders need the same items, so they skip none.
        """
        now, person = time.monotonic(), view.person
        with self._tabs_lock:
            self._tabs = {tab: seen for tab, seen in self._tabs.items() if now - seen[1] < _SECONDS_PRESENT}
            self._tabs[asked.tab] = None if person.grades or person.role == "reader" else asked.at, now
            taken = [scan for tab, (scan, _) in self._tabs.items() if scan and tab != asked.tab and not person.grades]
        return {"rows": view.queue_rows(asked.scans), "taken": taken}

    def _note_receipt(self, request: str, saved: bool) -> None:
        if request:
            self._receipts[request] = saved
        if len(self._receipts) > _RECEIPTS_KEPT:
            del self._receipts[next(iter(self._receipts))]

    def receipt(self, request: str) -> Json:
        """Say whether a decision whose answer was lost has been saved. If not, it never will be, however late."""
        with self._deciding:
            self._note_receipt(request, saved := self._receipts.get(request, False))
        return {"saved": saved}

    def _log(self, view: RunView, scan: str, asked: DecisionRequest) -> ReviewQueue:
        run, person, row = view.run, view.person, view.row(view.row(scan)["item"])
        if asked.decision not in ("exclude", "undo"):  # nobody can vouch for the class of a scan that cannot be shown
            self.picture(run, row["middle" if view.blind else "driver"])
        scans, (head, offset) = self.index.slices(row["case_id"]), self.index.log_index.position()
        queue = ReviewQueue(run, self.index.log_index.entries(scans, run, head.length))

        def on_entry(entry: Entry) -> None:
            if entry["scan"] in (*scans, None) and (entry["actor_type"] != "method" or entry["run"] == run):
                queue.apply(entry)

        def compose() -> list[Draft]:
            seen = queue.ever_decided(scan, person.name) or self._shown.has(person.name, asked.tab, row["case_id"])
            blind = view.blind and not seen and asked.decision != "undo"
            given = ReviewerDecision(asked.decision, person.name, asked.reason, asked.label, blind, person.role)
            return rules.drafts(queue, queue.item(scan, scans), person, given, asked.version)

        with self._deciding:
            if asked.request in self._receipts:
                raise InputError("This decision was already saved, or given up after a time-out.")
            AuditLog(self._state, self._site, on_entry, after=(head, offset)).append(compose)
            self._note_receipt(asked.request, True)
        return queue

    def decide(self, scan: str, asked: DecisionRequest, person: Person) -> Json:
        """Log a decision or a grade, synced to disk, and give the item's new row, of which a grader sees nothing.

        Raises:
            EditConflict: A job or another person has logged something about the item since it was shown.
        """
        view = RunView(self.index, self.index.sync(asked.run), person, asked.blind)
        case = view.row(scan)["case_id"]
        scans = self.index.slices(case)
        item = self._log(view, scan, asked).item(scan, scans)
        told = not person.grades and (item.decision or not view.blind)
        decided = {"scan": item.scan, "version": ""}
        if told:
            decided = {name: value for name, value in item.row().items() if not name.startswith("grade")}
        news: Json = {"rows": [], "taken": []}
        # The decision is in the log, so it must not be reported as failed.
        with suppress(Busy, Outdated, OctflError, OSError, sqlite3.Error):
            self._shown.add(person.name, asked.tab, [case] if told else [])
            news = self.show(asked, person, lambda now: self.news(asked, now))
        return news | {"decided": decided}
