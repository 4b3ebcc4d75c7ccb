"""Every qualification of a run's model, for the model card. No sentence names a site."""

import re

from octfl.common.text import counted
from octfl.reporting.site_scores import site_scores
from octfl.reporting.summary import Summary
from octfl.reporting.wording import listed

RECORD_KEY = "cautions"
"""Where `model.json` keeps them, so that they stay with a model that is copied out of its run's folder."""


def _without_site_names(text: str, summary: Summary) -> str:
    names = {*summary.sites, *(absence.site for absence in summary.missing)}
    longest_first = "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True))
    return re.sub(rf"(?<![\w-])({longest_first})(?![\w-])", "(a site)", text)


def _about_sites(summary: Summary) -> list[str]:
    absent = {absence.site for absence in summary.missing}
    scores = site_scores(summary)
    groups = {
        "could not take part at all, so the model never saw their scans": absent - summary.sites.keys(),
        "missed part of the run": absent & summary.sites.keys(),
        "had labels that the method could not judge": summary.with_verdict("undetermined"),
        "gave no score, and the model may do worse there": summary.sites.keys() - scores.keys() if scores else [],
    }
    return [f"{counted(len(sites), 'site')} {what}." for what, sites in groups.items() if sites]


def _about_classes(summary: Summary) -> list[str]:
    if not summary.test_confusion:
        return []
    untested = []
    never_found = []
    for number, (name, row) in enumerate(zip(summary.classes, summary.test_confusion, strict=True)):
        if not sum(row):
            untested.append(name)
        elif not row[number]:
            never_found.append(name)
    lines = []
    if untested:
        lines.append(f"The test set has no {listed(untested, len(untested))}, so its scores say nothing of those.")
    if never_found:
        lines.append(f"In the test set, the model never recognised {listed(never_found, len(never_found))}.")
    return lines


def cautions(summary: Summary) -> list[str]:
    """List the run's notes, and what its absent sites and its test set leave unknown."""
    notes = [*summary.notes, *(summary.evaluation.notes if summary.evaluation else [])]
    anonymous = [_without_site_names(note, summary) for note in notes]
    return [*anonymous, *_about_classes(summary), *_about_sites(summary)]
