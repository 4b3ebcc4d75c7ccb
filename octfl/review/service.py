"""The service behind one site's review page, shared by every open tab."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from octfl.audit.decisions import ReviewerDecision
from octfl.audit.entries import Draft, Entry, Head
from octfl.audit.identity import recorded_source, site_name
from octfl.audit.log import AuditLog, require_log
from octfl.common.errors import InputError, OctflError
from octfl.review import heatmaps, pictures, rules
from octfl.review.accounts import Team, read_team
from octfl.review.index import Busy, ReviewIndex
from octfl.review.items import Item, ReviewQueue
from octfl.review.log_index import Outdated
from octfl.review.messages import DecisionRequest, PollRequest, ViewRequest
from octfl.review.overview import overview
from octfl.review.rules import Person
from octfl.review.shown import ShownLabels
from octfl.review.views import Json, RunView

AnswerT = TypeVar("AnswerT")
_TAB_TIMEOUT_SECONDS = 20
_RECEIPTS_KEPT = 10_000


class _Tab(NamedTuple):
    """A browser tab: the scan that its reviewer is deciding on, and the time of its latest poll."""

    scan: str | None
    polled: float


class ReviewService:
    """The handler of the page's requests. Decisions are checked against the log itself, under its lock."""

    def __init__(self, state: Path, data: Path | None, model: Path | None = None) -> None:
        require_log(state)
        self._state = state
        self._site = site_name(state)
        self._data = pictures.data_folder(state, data)
        self._model = heatmaps.given_model(model) if model else None
        self._shown = ShownLabels(state)
        self.index = ReviewIndex(state)
        self._tabs: dict[str, _Tab] = {}
        self._tabs_lock = threading.Lock()
        self._overviews: dict[tuple[str, Person], tuple[tuple[Head, Any], Json]] = {}
        self._receipts: dict[str, bool] = {}
        self._decision_lock = threading.Lock()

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
        version = self.index.log_index.head(), self.index.database.note("files")
        counted_at, counted = self._overviews.get((view.run, view.person), (None, {}))
        if counted_at != version:
            ledger = self.index.review_queue(view.run, []).ledger
            names = [account.name for account in self.team().accounts]
            counted = overview(view, ledger, names) | {"site": self._site, "two_graders": view.person.two_graders}
            self._overviews[view.run, view.person] = version, counted
        return counted

    def item(self, scan: str, tab: str, view: RunView) -> Json:
        """Return an item, and if its labels are hidden, whether the person has `seen` them before."""
        shown = view.item(scan)
        seen = shown["hidden"] and self._shown.has(view.person.name, tab, view.row(scan)["case_id"])
        return shown | {"seen": seen}

    def _original(self, row: sqlite3.Row) -> pictures.Original:
        _, crop = recorded_source(self._state)
        return pictures.original(self._data, json.loads(row["file"]), row["frame"], row["image"], crop)

    def picture(self, run: str, scan: str, *, small: bool = False) -> bytes:
        """Return a scan as PNG."""
        row = RunView(self.index, run, Person(""), blind=False).row(scan)
        return pictures.png(self._original(row), small)

    def heatmap(self, scan: str, view: RunView) -> tuple[bytes, Json]:
        """Return a scan's heat map as PNG, with the class that it is for and the model's own answer."""
        if view.blind:
            raise InputError("The heat map shows what the model thinks, so it is not given in a blind review.")
        row = view.row(scan)
        model = self._model or heatmaps.run_model(self._state, view.run)
        view.revealed.add(row["case_id"])
        proposed = view.row(row["item"])["proposed"]
        pixels, depth = pictures.pixels(self._original(row))
        picture, label, answer = heatmaps.heatmap(model, pixels, depth, proposed)
        return pictures.encoded(picture), {"label": label, "answer": answer}

    def news(self, asked: PollRequest, view: RunView) -> Json:
        """Return the rows that a tab asks about, and the items that other tabs have open, which it should skip.

        Two graders need the same items, so they skip none.
        """
        now = time.monotonic()
        is_grader = view.person.is_one_of_two_graders
        takes_item = not is_grader and view.person.role != "reader"
        with self._tabs_lock:
            self._tabs = {name: tab for name, tab in self._tabs.items() if now - tab.polled < _TAB_TIMEOUT_SECONDS}
            self._tabs[asked.tab] = _Tab(asked.at if takes_item else None, now)
            taken = [tab.scan for name, tab in self._tabs.items() if tab.scan and name != asked.tab]
        return {"rows": view.queue_rows(asked.scans), "taken": [] if is_grader else taken}

    def _note_receipt(self, request: str, saved: bool) -> None:
        if request:
            self._receipts[request] = saved
        if len(self._receipts) > _RECEIPTS_KEPT:
            del self._receipts[next(iter(self._receipts))]

    def receipt(self, request: str) -> Json:
        """Say whether a decision whose answer was lost has been saved. If not, it never will be, however late."""
        with self._decision_lock:
            saved = self._receipts.get(request, False)
            self._note_receipt(request, saved)
        return {"saved": saved}

    def _log_decision(self, view: RunView, scan: str, asked: DecisionRequest) -> Item:
        """Check and log a decision, and return the item as it then stands."""
        run = view.run
        person = view.person
        row = view.item_row(scan)
        if asked.decision not in ("exclude", "undo"):  # nobody can vouch for the class of a scan that cannot be shown
            self.picture(run, row["middle" if view.blind else "driver"])
        scans = self.index.slices(row["case_id"])
        head, offset = self.index.log_index.position()
        queue = ReviewQueue(run, self.index.log_index.entries(scans, run, head.length))

        def on_entry(entry: Entry) -> None:
            of_another_run = entry["actor_type"] == "method" and entry["run"] != run
            if entry["scan"] in (*scans, None) and not of_another_run:
                queue.apply(entry)

        def compose() -> list[Draft]:
            seen = queue.ever_decided(scan, person.name) or self._shown.has(person.name, asked.tab, row["case_id"])
            blind = view.blind and not seen and asked.decision != "undo"
            detail = {"blind": blind, "role": person.role}
            given = ReviewerDecision(asked.decision, person.name, asked.reason, asked.label, detail)
            return rules.drafts(queue, queue.item(scan, scans), person, given, asked.version)

        with self._decision_lock:
            if asked.request in self._receipts:
                raise InputError("This decision was already saved, or given up after a time-out.")
            AuditLog(self._state, self._site, on_entry, after=(head, offset)).append(compose)
            self._note_receipt(asked.request, saved=True)
        return queue.item(scan, scans)

    def decide(self, scan: str, asked: DecisionRequest, person: Person) -> Json:
        """Log a decision or a grade, synced to disk, and give the item's new row, of which a grader sees nothing.

        Raises:
            EditConflict: A job or another person has logged something about the item since it was shown.
        """
        view = RunView(self.index, self.index.sync(asked.run), person, asked.blind)
        case = view.row(scan)["case_id"]
        item = self._log_decision(view, scan, asked)
        reveals_labels = not person.is_one_of_two_graders and (item.decision or not view.blind)
        decided = {"scan": item.scan, "version": ""}
        if reveals_labels:
            decided = {name: value for name, value in item.row().items() if not name.startswith("grade")}
        news: Json = {"rows": [], "taken": []}
        # The decision is in the log, so it must not be reported as failed.
        with suppress(Busy, Outdated, OctflError, OSError, sqlite3.Error):
            self._shown.add(person.name, asked.tab, [case] if reveals_labels else [])
            news = self.show(asked, person, lambda now: self.news(asked, now))
        return news | {"decided": decided}
