"""The files of a run's folder. All but the summary and the model are rewritten from the checkpoint each round."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from octfl.federation.client.private_gate import noise_sharers
from octfl.federation.method import State
from octfl.federation.privacy.accounting import epsilon_against_a_site
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.federation.settings import Settings
from octfl.methods import find_method
from octfl.models.saved import save_model
from octfl.reporting.intervals import by_class
from octfl.reporting.lines import write_lines
from octfl.reporting.metrics import against_commonest_class, scores
from octfl.reporting.report import try_report
from octfl.reporting.site_scores import lowest, site_scores
from octfl.reporting.stored import CONFIG, HEADS, METRICS, PROGRESS, REPORT, SUMMARY, Round
from octfl.reporting.summary import Absence, Privacy, Scores, SiteScore, SiteSummary, Stage, Summary, WorstSite
from octfl.storage.files import write_json, write_yaml
from octfl.storage.versions import Version


def _held_back_scores(record: RoundRecord, state: State) -> dict[str, Scores | None] | None:
    """Score the held-back scans in two pools: the sites whose labels are in no doubt, and the others."""
    if not record.held_back:
        return None
    doubted = {*state.sites("noisy"), *(s for s, j in state.judgements.items() if j.evidence.get("table_needed"))}
    pools = {"unflagged": record.held_back.keys() - doubted, "flagged": record.held_back.keys() & doubted}
    tables = {name: np.sum([record.held_back[s] for s in sites], axis=0) for name, sites in pools.items()}
    return {name: scores(table, with_counts=True) for name, table in tables.items()}


def metrics_line(record: RoundRecord, state: State) -> dict[str, Any]:
    """Build a round's line of `metrics.jsonl`."""
    line = Round(
        round=record.round,
        seconds=round(record.seconds, 3),
        edits=_stage(record).edits,
        missing=record.missing,
        test=scores(record.test),
        held_back=_held_back_scores(record, state),
    ).model_dump(exclude_unset=True)
    return {"round": line.pop("round"), "seconds": line.pop("seconds"), **record.measures, **line}


def _heads(records: Iterable[RoundRecord]) -> Iterator[dict[str, Any]]:
    for record in records:
        for site, status in sorted(record.audit.items()):
            yield {
                "round": record.round,
                "site": site,
                **status.model_dump(include={"length", "hash", "round_start", "labels"}),
            }


def _site_summary(site: str, samples: int, state: State, latest: RoundRecord) -> SiteSummary:
    judgement, status = state.judgements.get(site), latest.audit.get(site)
    return SiteSummary(
        samples=samples,
        verdict=judgement.verdict if judgement else None,
        flagged=site in state.sites("noisy"),
        edits=status.edits if status else 0,
        proposals=status.proposals if status else 0,
        suspects=status.suspects if status else 0,
        reason=judgement.reason if judgement else None,
        evidence=judgement.evidence if judgement else None,
        held_back=scores(latest.held_back.get(site), with_counts=True),
    )


def _site_score(site: str, closing: RoundRecord) -> SiteScore | None:
    counts = closing.site_counts.get(site)
    if not counts or not counts.counted:
        return None
    return SiteScore(
        basis="held_back" if counts.held_back else "left_out" if closing.left_out else "training",
        accuracy=counts.right / counts.counted,
        samples=counts.counted,
        withheld=counts.scans - counts.counted,
        confusion=counts.table.rows.tolist(),
    )


def _worst_site(summary: Summary) -> WorstSite | None:
    if not (found := site_scores(summary)):
        return None
    site = lowest(found)
    return WorstSite(site=site, accuracy=found[site].accuracy, basis=found[site].basis)


def _stage(record: RoundRecord) -> Stage:
    edits = {site: status.edits for site, status in record.audit.items() if status.edits is not None}
    return Stage(edits=edits, measures=record.measures)


def _privacy(checkpoint: Checkpoint, settings: Settings) -> Privacy:
    masked = bool(checkpoint.masked)
    if not settings.privacy_budget:
        return Privacy(secure_aggregation=masked, epsilon=None, delta=None)
    epsilon, delta = settings.privacy_budget
    weaker = epsilon_against_a_site(epsilon, delta, noise_sharers(settings, len(checkpoint.samples), masked=masked))
    return Privacy(secure_aggregation=masked, epsilon=epsilon, delta=delta, epsilon_against_a_site=weaker)


def _summary(checkpoint: Checkpoint, state: State, engine: str, closing: RoundRecord | None) -> Summary:
    records = [*checkpoint.history, *filter(None, [closing])] or [RoundRecord(round=0, seconds=0, missing={}, audit={})]
    kind, classes, latest = find_method(checkpoint.method), checkpoint.settings["classes"] or [], records[-1]
    table, detail = latest.test, None
    if found := latest.test_scores:  # the probabilities that prediction gives, not those of training's lower precision
        table = np.zeros((len(classes), len(classes)), dtype=int)
        np.add.at(table, (found.labels, found.probabilities.argmax(axis=1)), 1)
        detail = by_class(found.probabilities, found.labels, found.patients, classes)
    summary = Summary(
        run=checkpoint.run,
        method=checkpoint.method,
        about=(kind.__doc__ or "").strip().split("\n")[0],
        engine=engine,
        classes=classes,
        rounds_completed=len(checkpoint.history[1:]),
        rounds_planned=checkpoint.settings["rounds"] if kind.trains else 0,
        sites={site: _site_summary(site, n, state, latest) for site, n in checkpoint.samples.items()},
        test=scores(table),
        test_confusion=None if table is None else table.tolist(),
        test_detail=detail,
        held_back=_held_back_scores(latest, state),
        opening=_stage(records[0]),
        missing=[Absence(round=r.round, site=site, reason=why) for r in records for site, why in r.missing.items()],
        notes=state.notes,
        unused_settings=sorted(kind.settings_type._unused()),
        privacy=_privacy(checkpoint, kind.settings_type.model_validate(checkpoint.settings)),
    )
    for name in checkpoint.without_patient_ids:
        summary.sites[name].patient_ids = False
    if closing:
        for name, site in summary.sites.items():
            site.score = _site_score(name, closing)
        summary.closing, summary.worst_site = _stage(closing), _worst_site(summary)
        if table is not None:
            summary.notes = against_commonest_class(table, classes, "the test scans") + summary.notes
        elif at_sites := [counts.table.rows for counts in closing.site_counts.values()]:
            pooled = np.sum(at_sites, axis=0)
            summary.notes = against_commonest_class(pooled, classes, "the scans that the sites scored") + summary.notes
    return summary


def _write_history(folder: Path, checkpoint: Checkpoint, state: State, *closing: RoundRecord) -> None:
    if (folder / SUMMARY).exists():  # a finished run goes on
        (folder / REPORT).unlink(missing_ok=True)
        (folder / SUMMARY).unlink()
    write_yaml(folder / CONFIG, {"method": checkpoint.method, **checkpoint.settings}, Version.SETTINGS)
    write_lines(folder / METRICS, (metrics_line(record, state) for record in checkpoint.history[1:]), Version.METRICS)
    write_lines(folder / HEADS, _heads([*checkpoint.history, *closing]), Version.AUDIT_HEADS)


def write_progress(folder: Path, checkpoint: Checkpoint, state: State, engine: str) -> None:
    """Bring the settings, metrics and audit heads up to the checkpoint, with a summary so far in `progress.json`."""
    _write_history(folder, checkpoint, state)
    write_json(folder / PROGRESS, _summary(checkpoint, state, engine, None).as_json(), Version.SUMMARY)


def write_results(
    folder: Path, checkpoint: Checkpoint, settings: Settings, state: State, closing: RoundRecord, engine: str
) -> Summary:
    """Write the model and the last audit heads, and return the summary for `publish_summary`."""
    _write_history(folder, checkpoint, state, closing)
    if state.weights:
        privacy = dict(zip(("epsilon", "delta"), settings.privacy_budget or (), strict=False))
        origin = {"run": checkpoint.run, "method": checkpoint.method, "audit": list(_heads(checkpoint.history[-1:]))}
        rule = state._volume_rule()
        save_model(
            folder / "model",
            state.weights,
            backbone=settings.network,
            classes=settings.classes or [],
            preparation=settings.preparation,
            origin=origin | privacy | (rule.as_record(settings.classes or []) if rule else {}),
        )
    return _summary(checkpoint, state, engine, closing)


def publish_summary(folder: Path, summary: Summary) -> None:
    """Write the summary, which marks the run as finished, and then the report."""
    write_json(folder / SUMMARY, summary.as_json(), Version.SUMMARY)
    (folder / PROGRESS).unlink(missing_ok=True)
    try_report(folder)
