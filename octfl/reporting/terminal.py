"""A run's summary as a few lines of text."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from octfl.common.text import printable, some, table
from octfl.evaluation.scores import Evaluation, Scores
from octfl.reporting.evaluation import describe_evaluation, describe_referral, labelled_scores
from octfl.reporting.evidence import largest_confusions
from octfl.reporting.holdings import describe_holdings
from octfl.reporting.privacy import protections
from octfl.reporting.site_scores import lowest, qualifications, site_scores
from octfl.reporting.summary import SiteSummary, Summary
from octfl.reporting.wording import percent, unit_of, with_interval


def _model_line(name: str, found: Scores) -> str:
    return f"{name}: accuracy {percent(found.accuracy)}, macro-F1 {percent(found.macro_f1)}"


def _site_table(summary: Summary) -> str:
    sites = summary.sites
    scores = site_scores(summary)
    if summary.private:
        return table([["site", "patients (noised count)"], *([name, site.samples] for name, site in sites.items())])
    columns: dict[str, list[Any]] = {
        "scans": [site.samples for site in sites.values()],
        "verdict": [site.verdict or "–" for site in sites.values()],
        "estimated noise": [percent((site.evidence or {}).get("noise_rate")) for site in sites.values()],
        **{name: [getattr(site, name) for site in sites.values()] for name in ("edits", "proposals", "suspects")},
        "agreement": [percent(scores[name].accuracy if name in scores else None) for name in sites],
    }
    empty = {0, percent(None)}
    shown = {name: cells for name, cells in columns.items() if name in ("verdict", "edits") or set(cells) - empty}
    return table([["site", *shown], *zip(sites, *shown.values(), strict=True)])


def _evaluation_table(evaluation: Evaluation) -> str:
    labelled = labelled_scores(evaluation)
    pooled = labelled[0][1]
    rows: list[list[Any]] = [["", "patients", unit_of(pooled["samples"], pooled["eyes"]), "accuracy", "balanced"]]
    for label, scores in labelled:
        name = f"{label} (some classes)" if scores["partial"] else label
        accuracies = [with_interval(scores, measure) for measure in ("accuracy", "balanced_accuracy")]
        rows.append([name, scores["patients"], scores["samples"], *accuracies])
    return table(rows)


def _evaluation_lines(summary: Summary) -> list[str]:
    evaluation = summary.evaluation
    if not (evaluation and evaluation.pooled):
        return []
    accuracy = with_interval(evaluation.pooled, "accuracy")
    details = [f"  {line}" for line in describe_evaluation(evaluation)]
    return [f"Patients that the model had not seen: accuracy {accuracy}", *details]


def _noise_lines(name: str, site: SiteSummary) -> list[str]:
    confusions = largest_confusions(site.evidence or {})
    worst = [f"{item.likely} recorded as {item.recorded} (about {item.scans:.0f})" for item in confusions]
    return [f"{name}: {some(worst, 3)}"] if site.flagged and worst else []


def describe(content: Mapping[str, Any]) -> str:
    """Put a run's summary into words: the sites' verdicts and edits, the model's scores, and what went wrong."""
    summary = Summary.model_validate(content)
    if summary.inventory:
        absent = [f"{item.site} is missing: {item.reason}." for item in summary.missing]
        return "\n".join([*describe_holdings(summary.inventory), *map(printable, absent + summary.notes)])
    lines = []
    for name, site in summary.sites.items():
        lines += [f"{name}: {site.reason}"] if site.verdict == "undetermined" else _noise_lines(name, site)
    if summary.private:
        lines.append(f"Differential privacy: {protections(summary)[-1].meaning}")
    if summary.test:
        lines.append(_model_line("Test set", summary.test))
    if summary.test_referral:
        lines.append(f"  {describe_referral(summary.test_referral)}")
    on_unseen = _evaluation_lines(summary)
    lines += on_unseen
    for pool, found in (summary.held_back or {}).items():
        if found and not on_unseen:
            doubt = " (whose labels are suspect)" if pool == "flagged" else ""
            lines.append(_model_line(f"Held-back patients at {pool} sites{doubt}, without small classes", found))
    scores = site_scores(summary)
    if scores:
        worst = lowest(scores)
        lines.append(f"Lowest agreement with a site's labels: {percent(scores[worst].accuracy)}, at {worst}")
        lines += [f"  {line}" for line in qualifications(summary)]
    truth = summary.truth
    if truth:
        lines.append(
            f"Against truth.csv: {truth.corrected} of {truth.wrong} wrong labels corrected; recovery "
            f"{percent(truth.recovery)}, precision {percent(truth.precision)}, false corrections "
            f"{percent(truth.false_corrections)}"
        )
    missed = defaultdict(list)
    for item in summary.missing:
        missed[item.site, item.reason].append(item.round)
    lines += [f"{site} missed round {some(rounds, 8)}: {reason}." for (site, reason), rounds in missed.items()]
    top = (
        _evaluation_table(summary.evaluation) if summary.evaluation and summary.only_evaluates else _site_table(summary)
    )
    return "\n".join([top, "", *map(printable, lines + summary.notes)]).rstrip()
