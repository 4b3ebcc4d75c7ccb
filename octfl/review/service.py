"""The service behind one site's review page, shared by every open tab."""

import json
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from octfl.audit.entries import Draft, Entry, Head
from octfl.audit.identity import recorded_source, site_name
from octfl.audit.log import AuditLog, require_log
from octfl.common.errors import InputError, OctflError
from octfl.review import heatmaps, pictures, rules
from octfl.review.accounts import Team, read_team
from octfl.review.blindness import Json
from octfl.review.index import Busy, ReviewIndex
from octfl.review.items import ReviewQueue
from octfl.review.log_index import Outdated
from octfl.review.messages import Choice, DecisionRequest, PollRequest, ReceiptRequest, ViewRequest
from octfl.review.overview import overview
from octfl.review.rules import Person
from octfl.review.shown import ShownLabels
from octfl.review.views import HELD_BACK, RunView

AnswerT = TypeVar("AnswerT")
_TAB_TIMEOUT_SECONDS = 20


class EditConflict(Exception):
    """The item is no longer as the reviewer saw it."""


class _Tab(NamedTuple):
    """A browser tab: the scan that its reviewer is deciding on, and the time of its latest poll."""

    scan: str | None
    polled: float


class ReviewService:
    """The handler of the page's requests. Decisions are checked against the log itself, under its lock."""

    def __init__(self, state: Path, data: Path | None, model: Path | None = None, *, no_accounts: bool = False) -> None:
        require_log(state)
        self.state = state
        self._no_accounts = no_accounts
        self._site = site_name(state)
        self._data = pictures.data_folder(state, data)
        self._model = heatmaps.given_model(model) if model else None
        self._shown = ShownLabels(state)
        self.index = ReviewIndex(state)
        self._tabs: dict[str, _Tab] = {}
        self._tabs_lock = threading.Lock()
        self._overviews: dict[tuple[str, Person, bool], tuple[tuple[Head, Any], Json]] = {}
        self._given_up: set[str] = set()
        self._decision_lock = threading.Lock()

    def close(self) -> None:
        """Stop indexing, and close the files."""
        self.index.close()
        self._shown.close()

    def team(self) -> Team:
        """Return the accounts as they are now, so that a change needs no restart."""
        return read_team(self.state)

    def needs_sign_in(self, team: Team) -> bool:
        """Tell whether only people with accounts may use the page."""
        return bool(team.accounts) or (team.closed and not self._no_accounts)

    def record(self, draft: Draft) -> None:
        """Log an entry that concerns no scan."""
        AuditLog(self.state, self._site, lambda _: None, after=self.index.log_index.position()).append(lambda: [draft])

    def show(self, asked: ViewRequest, person: Person, build: Callable[[RunView], AnswerT]) -> AnswerT:
        """Build an answer from the run as the log now has it, and note whose labels the person sees in it."""
        view = RunView(self.index, self.index.sync(asked.run), person, asked.blind)
        answer = build(view)
        self._shown.add(person.name, asked.tab, view.knowledge.revealed)
        return answer

    def overview(self, view: RunView) -> Json:
        """Return the run's overview, which is counted again only when the log or the site's files have changed."""
        database = self.index.database
        version = self.index.log_index.head(), (database.note("files"), database.note("held back"))
        key = view.run, view.person, view.knowledge.blind
        counted_at, counted = self._overviews.get(key, (None, {}))
        if counted_at != version:
            counted = overview(view, self.team()) | {"site": self._site}
            self._overviews[key] = version, counted
        return counted

    def item(self, scan: str, tab: str, view: RunView) -> Json:
        """Return an item, and if its labels are hidden, whether the person has `seen` them before."""
        shown = view.item(scan)
        seen = shown["hidden"] and self._shown.has(view.person.name, tab, view.row(scan)["case_id"])
        return shown | {"seen": seen}

    def _original(self, row: sqlite3.Row) -> pictures.Original:
        _, crop = recorded_source(self.state)
        return pictures.original(self._data, json.loads(row["file"]), row["frame"], row["image"], crop)

    def picture(self, run: str, scan: str, *, small: bool = False) -> pictures.Picture:
        """Return a scan as PNG, with what its file says about it."""
        row = RunView(self.index, run, Person(""), blind=False).row(scan)
        return pictures.picture(self._original(row), small)

    def heatmap(self, scan: str, view: RunView) -> tuple[bytes, Json]:
        """Return a scan's heat map as PNG, with the class that it is for and the model's own answer."""
        view.knowledge.require_sight("The heat map")
        row = view.row(scan)
        model = self._model or heatmaps.run_model(self.state, view.run)
        view.knowledge.revealed.add(row["case_id"])
        proposed = view.row(row["item"])["proposed"]
        pixels, metadata = pictures.pixels(self._original(row))
        picture, label, answer = heatmaps.heatmap(model, pixels, metadata.depth, proposed)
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

    def _is_logged(self, scan: str, request: str) -> bool:
        entries, _ = self.index.log_index.history(scan)
        return any(entry["detail"].get("request") == request for entry in entries)

    def receipt(self, scan: str, asked: ReceiptRequest, person: Person) -> Json:
        """Say whether a choice whose answer was lost is in the log. If not, it never will be, however late it comes."""
        with self._decision_lock:  # a choice that is being written is in the log by now
            self._given_up.add(asked.request)

        def look_up(view: RunView) -> Json:
            row = view.item_row(scan)
            slices = self.index.slices(row["case_id"])
            saved = any(self._is_logged(part, asked.request) for part in slices)
            return {"saved": saved, "version": view.knowledge.version(row)}

        return self.show(asked, person, look_up)

    def _append(self, run: str, scans: Sequence[str], compose: Callable[[ReviewQueue], list[Draft]]) -> ReviewQueue:
        """Log what `compose` makes of some scans' items under the log's lock, and return them as they then stand."""
        head, offset = self.index.log_index.position()
        queue = ReviewQueue(run, self.index.log_index.entries(scans, run, head.length))
        wanted = {*scans, None}

        def on_entry(entry: Entry) -> None:
            of_another_run = entry["actor_type"] == "method" and entry["run"] != run
            if entry["scan"] in wanted and not of_another_run:
                queue.apply(entry)

        with self._decision_lock:
            AuditLog(self.state, self._site, on_entry, after=(head, offset)).append(lambda: compose(queue))
        return queue

    def _log_choice(self, view: RunView, scan: str, asked: DecisionRequest) -> Json:
        """Check and log a choice, and return what the person may then know of the item."""
        person = view.person
        knowledge = view.knowledge
        row = view.item_row(scan)
        hidden = knowledge.hides(row)
        if hidden and asked.decision in ("accept", "keep"):
            raise InputError("In a blind review, choose a class.")
        if asked.decision in ("accept", "keep", "relabel", "other"):  # nobody can vouch for a scan that cannot be shown
            self.picture(view.run, row["middle" if hidden else "driver"])
        scans = self.index.slices(row["case_id"])

        def compose(queue: ReviewQueue) -> list[Draft]:
            if asked.request in self._given_up:
                raise InputError("This decision was given up after a time-out.")
            item = queue.item(scan, scans)
            if knowledge.version(view.updated_row(row, item)) != asked.version:
                raise EditConflict
            seen = queue.ever_decided(scan, person.name) or self._shown.has(person.name, asked.tab, row["case_id"])
            blind = hidden and not seen and asked.decision != "undo"
            detail = {"blind": blind, "sample": asked.sample, "request": asked.request}
            return rules.drafts(queue, item, person, asked, detail)

        item = self._append(view.run, scans, compose).item(scan, scans)
        return knowledge.describe(view.updated_row(row, item))

    def decide(self, scan: str, asked: DecisionRequest, person: Person) -> Json:
        """Log a choice, synced to disk, and give the item's new row with the news.

        Raises:
            EditConflict: A job or another person has changed what this person was shown of the item.
        """
        view = RunView(self.index, self.index.sync(asked.run), person, asked.blind)
        decided = self._log_choice(view, scan, asked)
        news: Json = {"rows": [], "taken": []}
        # The choice is in the log, so it must not be reported as failed.
        with suppress(Busy, Outdated, OctflError, OSError, sqlite3.Error):
            self._shown.add(person.name, asked.tab, view.knowledge.revealed)
            news = self.show(asked, person, lambda now: self.news(asked, now))
        return news | {"decided": decided}

    def send_held_back(self, view: RunView) -> Json:
        """Send the graders every held-back item that they have not had, and count those."""
        held_back = [row["scan"] for row in view.select(f"SELECT scan {HELD_BACK}")]
        cases = self.index.cases_of(held_back)
        choice = Choice(decision="send", reason="It is held back, and graded as the reference standard.")
        sent = []

        def compose(queue: ReviewQueue) -> list[Draft]:
            for case in cases:
                for item in queue.items(case):
                    if item.is_sendable and queue.ledger.still_held(item.scan):
                        sent.append(rules.drafts(queue, item, view.person, choice, {}))
            return [draft for drafts in sent for draft in drafts]

        self._append(view.run, [scan for case in cases for scan in case], compose)
        return {"sent": len(sent)}
