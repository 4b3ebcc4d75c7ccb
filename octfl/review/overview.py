"""The overview of one run: how many items of each sort there are, and how well people and the method agree."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from sqlite3 import Row

from octfl.audit.ledger import Ledger
from octfl.common.text import fold
from octfl.review.agreement import cohen_kappa, estimate
from octfl.review.views import SAMPLE, Json, RunView, status_of

_SORT = ("kind", "recorded", "proposed", "outcome", "status", "grades")
_GROUPS = "kind, recorded, proposed, outcome, label, grader1, grade1, grader2, grade2"


def _tally(rows: Sequence[Row], by: Sequence[str] = _SORT) -> list[Json]:
    """Count by sort, in an order that tells nothing of any one item."""
    counts = Counter[tuple[object, ...]]()
    for row in rows:
        counts[tuple(row[name] for name in by)] += row["count"]
    return [dict(zip(by, sort, strict=True)) | {"count": counts[sort]} for sort in sorted(counts, key=repr)]


def _agreement(sample: Sequence[Row], population: int) -> Json:
    """The estimate, that from blind decisions alone, and the undecided item that keeps later ones from counting."""
    outcomes = [row["outcome"] for row in sample]
    found = estimate(outcomes, population)
    uncounted = sum(map(bool, outcomes[found.reviewed :]))
    gap = {name: sample[found.reviewed][name] for name in ("scan", "status")} if uncounted else None
    return asdict(found) | {
        "blind": asdict(estimate(outcomes, population, [row["blind"] for row in sample])),
        "skipped": gap and gap | {"uncounted": uncounted},
    }


def _kappas(groups: Sequence[Row], names: dict[str, str]) -> list[Json]:
    """κ for each pair of graders, and against the method for each grader and for the final decisions.

    A lone grade counts nowhere. Between graders, ungradable is an answer like any other. Against the method, items
    count only if both named a class.
    """
    tables: dict[tuple[str, ...], Counter[tuple[Hashable, Hashable]]] = defaultdict(Counter)
    for row in groups:
        method, count = fold(row["proposed"] or ""), row["count"]
        if row["grader2"]:
            grades = sorted((row[f"grader{n}"], fold(row[f"grade{n}"] or "")) for n in (1, 2))
            tables["graders", grades[0][0], grades[1][0]][grades[0][1], grades[1][1]] += count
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
    standing = f"{status_of(view.person)} AS status, (grader1 NOT NULL) + (grader2 NOT NULL) AS grades"
    groups = view.select(
        f"""SELECT {_GROUPS}, {standing}, count(*) AS count FROM items INDEXED BY tally
        WHERE run = :run AND kind IS NOT NULL GROUP BY {_GROUPS}"""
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
    if view.person.grades:
        own = ("kind", "status")
        return about | {"tally": _tally(groups, own), "sample": _tally(sample, own), "agreement": None, "kappas": []}
    return about | {
        "tally": _tally(groups),
        "sample": _tally(sample),
        "agreement": _agreement(sample, changes),
        "kappas": _kappas(groups, {fold(name): name for name in names}),
    }
