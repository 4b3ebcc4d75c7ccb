"""`report.html`, one page that needs no network and runs no script, with its tables as CSV and its figures as SVG."""

from collections import defaultdict
from functools import cache
from os import PathLike
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from octfl.common.progress import log
from octfl.common.text import counted, printable
from octfl.data.holdings import StudyHoldings
from octfl.reporting import evidence, site_scores, wording
from octfl.reporting.answer import answers
from octfl.reporting.evaluation import EVALUATION_BASES, labelled_scores
from octfl.reporting.figures import Figures, relabelling_rounds
from octfl.reporting.gaps import gaps, when
from octfl.reporting.holdings import DRAFT, by_device, draft_file, side_by_side
from octfl.reporting.privacy import in_plain_words, protections
from octfl.reporting.stored import FIGURES, REPORT, TABLES, StoredRun, read_run
from octfl.reporting.tables import tables_of
from octfl.storage.files import save_csv, write_atomic
from octfl.storage.versions import Version


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("octfl.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value,
    )
    for helper in (counted, wording.duration, wording.listed, wording.percent, wording.plain, wording.spans, when):
        environment.filters[helper.__name__] = helper
    environment.globals |= {"lay_out": evidence.lay_out, "confusion_matrix": evidence.confusion_matrix}
    environment.globals |= {"bases": site_scores.BASES, "bounds": site_scores.bounds}
    environment.globals |= {"count_matrix": evidence.count_matrix, "unit_of": wording.unit_of}
    environment.globals |= {"evaluation_bases": EVALUATION_BASES, "labelled_scores": labelled_scores}
    return environment


def _absences(run: StoredRun) -> dict[tuple[str, str], list[int]]:
    rounds = defaultdict(list)
    for absence in run.summary.missing:
        rounds[absence.site, absence.reason].append(absence.round)
    return rounds


def _mean_weights(run: StoredRun) -> dict[str, float]:
    averaged = [line.site_share for line in run.rounds if line.site_share]
    return {site: fmean(shares.get(site, 0) for shares in averaged) for site in run.summary.sites if averaged}


def _write_inventory(stored: StoredRun, holdings: StudyHoldings) -> Path:
    """Write an inventory's page, and its draft unless there is one, which a person may have corrected."""
    draft = draft_file(holdings)
    if not (stored.folder / DRAFT).exists():
        write_atomic(stored.folder / DRAFT, draft)
    template = _templates().get_template("inventory.html")
    page = template.render(
        format=Version.REPORT,
        summary=stored.summary,
        holdings=holdings,
        labels=side_by_side(holdings),
        devices=by_device(holdings),
        draft=draft,
        absences=_absences(stored),
    )
    write_atomic(stored.folder / REPORT, page)
    return stored.folder / REPORT


def write_report(run: str | PathLike[str]) -> Path:
    """Write a run's `report.html` afresh from its other files, with `tables/` and `figures/`, and return its path.

    Args:
        run: A run's folder, finished or not, or a job's folder as NVFlare's admin console downloads it.

    Raises:
        InputError: The folder holds no run, or one of its files is damaged.
    """
    stored = read_run(Path(run))
    if stored.summary.inventory:
        return _write_inventory(stored, stored.summary.inventory)
    figures = Figures(stored)
    page = (
        _templates()
        .get_template("report.html")
        .render(
            format=Version.REPORT,
            run=stored,
            summary=stored.summary,
            answers=answers(stored),
            gaps=gaps(stored),
            scores=site_scores.site_scores(stored.summary),
            figures=figures,
            relabelling=relabelling_rounds(stored),
            weights=_mean_weights(stored),
            protections=protections(stored.summary),
            privacy=in_plain_words(stored.summary),
            absences=_absences(stored),
        )
    )
    write_atomic(stored.folder / REPORT, page)
    (stored.folder / TABLES).mkdir(exist_ok=True)
    for name, rows in tables_of(page).items():
        save_csv(stored.folder / TABLES / f"{name}.csv", rows)
    for chart in figures.every_chart():
        drawing = _templates().get_template("figure.svg").render(chart=chart).lstrip()
        write_atomic(stored.folder / FIGURES / f"{wording.file_stem(chart.title)}.svg", drawing)
    return stored.folder / REPORT


def try_report(run: Path) -> None:
    """Write the report, and only warn if that fails: a run's outcome must not depend on it."""
    try:
        write_report(run)
    except Exception as error:
        log.warning("The report could not be written (%r). Nothing else is affected; try 'octfl report'.", error)
