"""The overview of one run: how many items of each sort there are, and how well people and the method agree."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from sqlite3 import Row

from octfl.audit.ledger import Ledger
from octfl.common.text import fold
from octfl.review.agreement import cohen_kappa, estimate
from octfl.review.views import SAMPLE, Json, RunView, status_sql

_TALLY_COLUMNS = ("kind", "recorded", "proposed", "outcome", "status", "grades")
_GROUP_COLUMNS = "kind, recorded, proposed, outcome, label, grader1, grade1, grader2, grade2"


def _tally(rows: Sequence[Row], by: Sequence[str] = _TALLY_COLUMNS) -> list[Json]:
    """Count the items with each combination of values, in an order that reveals nothing about any one item."""
    counts = Counter[tuple[object, ...]]()
    for row in rows:
        counts[tuple(row[name] for name in by)] += row["count"]
    return [dict(zip(by, values, strict=True)) | {"count": counts[values]} for values in sorted(counts, key=repr)]


def _agreement(sample: Sequence[Row], population: int) -> Json:
    """Estimate the agreement from all decisions and from blind ones, and name an item that blocks later decisions."""
    outcomes = [row["outcome"] for row in sample]
    overall = estimate(outcomes, population)
    blind = estimate(outcomes, population, [row["blind"] for row in sample])
    uncounted = sum(map(bool, outcomes[overall.reviewed :]))
    skipped = None
    if uncounted:
        first_undecided = sample[overall.reviewed]
        skipped = {"scan": first_undecided["scan"], "status": first_undecided["status"], "uncounted": uncounted}
    return asdict(overall) | {"blind": asdict(blind), "skipped": skipped}


def _kappas(groups: Sequence[Row], names: dict[str, str]) -> list[Json]:
    """Compute κ for each pair of graders, and against the method for each grader and for the final decisions.

    A lone grade counts nowhere. Between graders, ungradable is an answer like any other. Against the method, items
    count only if both named a class.
    """
    tables: dict[tuple[str, ...], Counter[tuple[Hashable, Hashable]]] = defaultdict(Counter)
    for row in groups:
        method = fold(row["proposed"] or "")
        count = row["count"]
        if row["grader2"]:
            grades = sorted((row[f"grader{n}"], fold(row[f"grade{n}"] or "")) for n in (1, 2))
            (first, first_grade), (second, second_grade) = grades
            tables["graders", first, second][first_grade, second_grade] += count
            for grader, grade in grades:
                if grade and method:
                    tables["method", grader][grade, method] += count
        if row["outcome"] and row["label"] and method:
            tables["method",][fold(row["label"]), method] += count
    return [
        {"against": against, "graders": [names.get(grader, grader) for grader in graders]} | asdict(cohen_kappa(table))
        for (against, *graders), table in sorted(tables.items())
    ]


def overview(view: RunView, ledger: Ledger, names: Sequence[str]) -> Json:
    """Return the run, the other runs, the counts and the agreement. `names` are those of the site's accounts.

    One of two graders gets only their own progress. Any other count would tell them, as it moved with each grade, the
    scan's labels or whether the other grader agreed.
    """
    standing = f"{status_sql(view.person)} AS status, (grader1 NOT NULL) + (grader2 NOT NULL) AS grades"
    groups = view.select(
        f"""SELECT {_GROUP_COLUMNS}, {standing}, count(*) AS count FROM items INDEXED BY tally
        WHERE run = :run AND kind IS NOT NULL GROUP BY {_GROUP_COLUMNS}"""
    )
    sample = view.select(f"SELECT *, {standing}, 1 AS count {SAMPLE}")
    changes = sum(row["count"] for row in groups if row["kind"] in ("edit", "propose") and row["proposed"])
    about = {
        "run": view.run,
        "runs": [dict(row) for row in view.select("SELECT run, time, method FROM runs ORDER BY seq DESC")],
        "policy": ledger.policy,
        "closed": ledger.closed,
        "classes": list(ledger.classes.values()),
        "cases": bool(view.select("SELECT 1 FROM notes WHERE name = 'cases' AND value")),
    }
    if view.person.is_one_of_two_graders:
        own = ("kind", "status")
        return about | {"tally": _tally(groups, own), "sample": _tally(sample, own), "agreement": None, "kappas": []}
    return about | {
        "tally": _tally(groups),
        "sample": _tally(sample),
        "agreement": _agreement(sample, changes),
        "kappas": _kappas(groups, {fold(name): name for name in names}),
    }
