"""The overview of one run: how many items of each sort there are, and how well people and the method agree."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from itertools import combinations, takewhile
from sqlite3 import Row

from octfl.common.text import fold
from octfl.review.accounts import Team
from octfl.review.agreement import cohen_kappa, estimate
from octfl.review.blindness import STATUS_INPUTS, Json, status_sql
from octfl.review.items import ASK, NOT_CLASSES, read_grades
from octfl.review.rules import Person
from octfl.review.views import HELD_BACK, SAMPLE, RunView

_LISTED = "FROM items INDEXED BY tally WHERE run = :run AND kind IS NOT NULL"
_GROUP_COLUMNS = ", ".join(("kind", "recorded", "proposed", "label", *STATUS_INPUTS))
_DERIVED_COLUMNS = """(grader1 NOT NULL) + (grader2 NOT NULL) AS grade_count, referrer NOT NULL AS referred,
    grades IS NULL AND referrer IS NULL AS sendable"""


def _groups(view: RunView, source: str) -> list[Row]:
    """Count the items of `source` that are alike in all that the overview needs."""
    columns = f"{_GROUP_COLUMNS}, {_DERIVED_COLUMNS}, {view.knowledge.status} AS status, count(*) AS count"
    return view.select(f"SELECT {columns} {source} GROUP BY {_GROUP_COLUMNS}")


def _tally(rows: Sequence[Row], by: Sequence[str]) -> list[Json]:
    """Count the items with each combination of values, in an order that reveals nothing about any one item."""
    counts = Counter[tuple[object, ...]]()
    for row in rows:
        counts[tuple(row[name] for name in by)] += row["count"]
    return [dict(zip(by, values, strict=True)) | {"count": counts[values]} for values in sorted(counts, key=repr)]


def _gap(sample: Sequence[Row]) -> Json | None:
    """Describe the first undecided item of the sample, if it keeps later decisions from counting.

    An undecided item was `skipped` only if someone who was working through the sample has decided a later one, and
    it is not waiting for an adjudicator or a colleague.
    """
    counted = len(list(takewhile(lambda row: row["outcome"], sample)))
    rest = sample[counted:]
    uncounted = sum(row["outcome"] is not None for row in rest)
    if not uncounted:
        return None
    reached = max((position for position, row in enumerate(rest) if row["in_sample"]), default=0)
    skipped = sum(row["outcome"] is None and row["grade_count"] < 2 and not row["referred"] for row in rest[:reached])
    return {"scan": rest[0]["scan"], "status": rest[0]["status"], "uncounted": uncounted, "skipped": skipped}


def _agreement(view: RunView, sample: Sequence[Row], population: int) -> Json:
    """Estimate the agreement from all decisions and from blind ones. In blind mode only one's own count."""
    outcomes = [row["outcome"] for row in sample]
    me = fold(view.person.name)
    known = [not view.knowledge.blind or fold(row["decided_by"] or "") == me for row in sample]
    blind = [is_known and row["blind"] for is_known, row in zip(known, sample, strict=True)]
    return {
        **asdict(estimate(outcomes, population, known)),
        "blind": asdict(estimate(outcomes, population, blind)),
        "gap": _gap(sample),
    }


def _kappas(groups: Sequence[Row]) -> list[Json]:
    """Compute κ for each pair of graders, and against the method for each grader and for the final decisions.

    Only first grades count, and only once two graders have given one. Between graders, ungradable and other pathology
    are answers like any class, and asking a colleague is none. Against the method, both must have named a class.
    """
    tables: dict[tuple[str, ...], Counter[tuple[Hashable, Hashable]]] = defaultdict(Counter)
    spellings: dict[str, str] = {}
    for row in groups:
        method = fold(row["proposed"] or "")
        count = row["count"]
        grades = read_grades(row["grades"])
        spellings |= {fold(grade.grader): grade.grader for grade in grades}
        answers = {fold(grade.grader): grade.first for grade in grades if grade.first != ASK}
        for one, other in combinations(sorted(answers), 2):
            tables["graders", one, other][fold(answers[one]), fold(answers[other])] += count
        if method and len(grades) > 1:
            for grader, given in answers.items():
                if given not in NOT_CLASSES:
                    tables["method", grader][fold(given), method] += count
        if row["outcome"] and row["label"] and method:
            tables["method",][fold(row["label"]), method] += count
    return [
        {"against": against, "graders": [spellings[grader] for grader in graders]} | asdict(cohen_kappa(table))
        for (against, *graders), table in sorted(tables.items())
    ]


def _all_kappas(listed: Sequence[Row], held_back: Sequence[Row]) -> list[Json]:
    of_all = [kappa | {"held_back": False} for kappa in _kappas(listed)]
    return of_all + [kappa | {"held_back": True} for kappa in _kappas(held_back)]


def kappas(view: RunView) -> list[Json]:
    """Compute every κ over all items, and then over the `held_back` ones alone."""
    return _all_kappas(_groups(view, _LISTED), _groups(view, HELD_BACK))


def _graders_progress(view: RunView, team: Team) -> list[Json]:
    """Count what each grader has graded and has left, as their own pages do."""
    progress = []
    for name in sorted(account.name for account in team.accounts if account.role == "grader"):
        status = status_sql(Person(name, "grader", two_graders=True))
        rows = view.select(f"SELECT {status} AS status, count(*) AS count {_LISTED} GROUP BY status", me=fold(name))
        counts = {row["status"]: row["count"] for row in rows}
        progress.append({"name": name, "graded": counts.get("decided", 0), "left": counts.get("open", 0)})
    return progress


def overview(view: RunView, team: Team) -> Json:
    """Return the run, the other runs, and as much of the counts and the agreement as the person may know."""
    knowledge = view.knowledge
    ledger = view.ledger()
    listed = _groups(view, _LISTED)
    held_back = _groups(view, HELD_BACK)
    sample = view.select(f"SELECT *, {_DERIVED_COLUMNS}, {knowledge.status} AS status, 1 AS count {SAMPLE}")
    ((changes,),) = view.select("SELECT count(*) FROM items WHERE run = :run AND draw IS NOT NULL")
    runs = view.select("SELECT run, time, method FROM runs ORDER BY only_reads, seq DESC")
    return {
        "run": view.run,
        "runs": [dict(row) for row in runs],
        "policy": ledger.policy,
        "closed": ledger.closed,
        "classes": list(ledger.classes.values()),
        "cases": bool(view.select("SELECT 1 FROM notes WHERE name = 'cases' AND value")),
        "id_starts": view.id_starts(),
        "two_graders": view.person.two_graders,
        "tally": _tally(listed, knowledge.tally_columns),
        "sample": _tally(sample, knowledge.tally_columns),
        "held_back": _tally(held_back, knowledge.tally_columns),
        "agreement": None if view.person.is_one_of_two_graders else _agreement(view, sample, changes),
        "kappas": [] if knowledge.blind else _all_kappas(listed, held_back),
        "graders": _graders_progress(view, team) if view.person.two_graders and not knowledge.blind else [],
    }
