"""`octfl reviewers export`: each grader's grade, the adjudication and κ, as two tables."""

from contextlib import closing
from os import PathLike
from pathlib import Path
from sqlite3 import Row

from octfl.audit.log import require_log
from octfl.review.blindness import Json, place
from octfl.review.index import ReviewIndex
from octfl.review.items import read_grades
from octfl.review.overview import kappas
from octfl.review.rules import Person
from octfl.review.views import WITH_FILES, RunView
from octfl.storage.files import require_new, save_csv

Table = list[list[object]]
_ITEM_COLUMNS = ("slices", "held_back", "recorded", "proposed", "decision", "decided_by", "settled_by")
_GRADE_COLUMNS = ("grader", "first_grade", "grade", "blind")
_KAPPA_HEADER = ("items", "rater_1", "rater_2", "count", "agreed", "kappa", "kappa_low", "kappa_high")


def _grades_table(rows: list[Row]) -> Table:
    """Build a row for each item, with a set of columns for each of its graders."""
    grades = [read_grades(row["grades"]) for row in rows]
    most_graders = max([2, *map(len, grades)])
    grade_columns = [f"{name}_{number}" for number in range(1, most_graders + 1) for name in _GRADE_COLUMNS]
    table: Table = [["scan", "file", "frame", "patient", *_ITEM_COLUMNS, *grade_columns]]
    for row, item_grades in zip(rows, grades, strict=True):
        cells: list[object] = []
        for grade in item_grades:
            cells += [grade.grader, grade.first, grade.standing, int(grade.blind)]
        cells += [None] * (len(grade_columns) - len(cells))
        table.append([row["scan"], *place(row).values(), *(row[name] for name in _ITEM_COLUMNS), *cells])
    return table


def _kappa_row(kappa: Json) -> list[object]:
    raters = kappa["graders"] or ["(final decisions)"]
    if kappa["against"] == "method":
        raters = [*raters, "(method)"]
    figures = [kappa["value"], *(kappa["interval"] or (None, None))]
    rounded = [None if figure is None else round(figure, 4) for figure in figures]
    return ["held back" if kappa["held_back"] else "all", *raters, kappa["count"], kappa["agreed"], *rounded]


def grading_tables(view: RunView) -> dict[str, Table]:
    """Build the tables of every item that has a grade or a decision, by file name."""
    view.knowledge.require_sight("The export")
    dealt_with = "kind IS NOT NULL AND coalesce(grades, decision) IS NOT NULL"
    rows = view.select(f"SELECT * FROM {WITH_FILES} WHERE run = :run AND {dealt_with} ORDER BY place")
    view.knowledge.revealed.update(row["case_id"] for row in rows)
    return {"grades.csv": _grades_table(rows), "kappa.csv": [list(_KAPPA_HEADER), *map(_kappa_row, kappas(view))]}


def export_grades(state: str | PathLike[str], *, out: str | PathLike[str], run: str | None = None) -> int:
    """Write each grader's grades with the final decisions, and Cohen's κ. Returns the number of scans or cases.

    Args:
        state: The site's state folder.
        out: The folder for `grades.csv` and `kappa.csv`. The first names files and patients.
        run: The run whose scans and proposals are meant. By default, the latest.
    """
    require_log(Path(state))
    folder = Path(out)
    with closing(ReviewIndex(Path(state))) as index:
        tables = grading_tables(RunView(index, index.sync(run, timeout=None), Person(""), blind=False))
    for name in tables:
        require_new(folder / name)
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        save_csv(folder / name, table)
    return len(tables["grades.csv"]) - 1
