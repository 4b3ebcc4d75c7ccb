"""The files of a run's folder. All but the summary and the model are rewritten from the checkpoint each round."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from octfl.data.holdings import StudyHoldings
from octfl.evaluation.cases import Answers
from octfl.evaluation.counts import no_better_than_majority_class, pooled, scores
from octfl.evaluation.measures import by_class, measure
from octfl.evaluation.scores import Scores
from octfl.evaluation.tally import Rubric
from octfl.federation.method import State
from octfl.federation.privacy.accounting import epsilon_against_a_site
from octfl.federation.privacy.private_gate import noise_sharers
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.federation.settings import RunSettings, TrainingSettings
from octfl.methods import find_method
from octfl.models.saved import save_model
from octfl.reporting import cautions
from octfl.reporting.lines import write_lines
from octfl.reporting.report import try_report
from octfl.reporting.site_scores import lowest, site_scores
from octfl.reporting.stored import CONFIG, HEADS, METRICS, PROGRESS, REPORT, SUMMARY, Round
from octfl.reporting.summary import Absence, Basis, Privacy, SiteScore, SiteSummary, Stage, Summary, WorstSite
from octfl.reporting.wording import percent
from octfl.storage.files import write_json, write_yaml
from octfl.storage.versions import Version


def _held_back_scores(record: RoundRecord, state: State) -> dict[str, Scores | None] | None:
    """Score the held-back cases in two pools: the sites whose labels are in no doubt, and the others."""
    if not record.held_back:
        return None
    doubted = {site for site, judgement in state.judgements.items() if judgement.labels_doubted}
    doubted.update(state.sites("noisy"))
    unflagged = pooled(table for site, table in record.held_back.items() if site not in doubted)
    flagged = pooled(table for site, table in record.held_back.items() if site in doubted)
    return {"unflagged": scores(unflagged, with_counts=True), "flagged": scores(flagged, with_counts=True)}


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
    judgement = state.judgements.get(site)
    status = latest.audit.get(site)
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
        score=_site_score(site, latest),
        gain=state.gains.get(site),
    )


def _site_score(site: str, record: RoundRecord) -> SiteScore | None:
    """The site's score from the run's last step or, without that, from the round's held-back cases."""
    counts = record.site_counts.get(site)
    if counts and counts.counted:
        basis: Basis = "training"
        if counts.held_back:
            basis = "held_back"
        elif record.left_out:
            basis = "left_out"
        return SiteScore(
            basis=basis,
            accuracy=counts.right / counts.counted,
            samples=counts.counted,
            withheld=counts.scans - counts.counted,
            eyes=counts.eyes,
            confusion=counts.table.rows.tolist(),
        )
    held_back = scores(record.held_back.get(site), with_counts=True)
    if held_back is None:
        return None
    return SiteScore(basis="held_back", withheld=None, **held_back.model_dump(exclude={"macro_f1"}))


def _worst_site(summary: Summary) -> WorstSite | None:
    found = site_scores(summary)
    if not found:
        return None
    site = lowest(found)
    return WorstSite(site=site, accuracy=found[site].accuracy, basis=found[site].basis)


def _stage(record: RoundRecord) -> Stage:
    edits = {site: status.edits for site, status in record.audit.items() if status.edits is not None}
    return Stage(edits=edits, measures=record.measures)


def _privacy(checkpoint: Checkpoint, settings: RunSettings) -> Privacy:
    masked = bool(checkpoint.masked)
    if not settings.privacy_budget:
        return Privacy(secure_aggregation=masked, epsilon=None, delta=None)
    epsilon, delta = settings.privacy_budget
    weaker = epsilon_against_a_site(epsilon, delta, noise_sharers(settings, len(checkpoint.samples), masked=masked))
    return Privacy(secure_aggregation=masked, epsilon=epsilon, delta=delta, epsilon_against_a_site=weaker)


def _majority_class_notes(test: np.ndarray | None, closing: RoundRecord, classes: list[str]) -> list[str]:
    """A note, if the model does no better than always predicting the commonest class."""
    table = test
    scans = "the test scans"
    if table is None:
        table = pooled(counts.table.rows for counts in closing.site_counts.values())
        scans = "the scans that the sites scored"
    if table is None or not no_better_than_majority_class(table):
        return []
    class_sizes = table.sum(axis=1)
    return [
        f"The model is no better than always saying {classes[class_sizes.argmax()]}, which is right on "
        f"{percent(class_sizes.max() / class_sizes.sum())} of {scans}. Train for more rounds, or check 'learning_rate' "
        "and the labels."
    ]


def _summary(checkpoint: Checkpoint, state: State, engine: str, closing: RoundRecord | None) -> Summary:
    kind = find_method(checkpoint.method)
    settings = kind.settings_type.model_validate(checkpoint.settings)
    classes = settings.classes or []
    records = [*checkpoint.history, closing] if closing else checkpoint.history
    records = records or [RoundRecord(round=0, seconds=0, missing={}, audit={})]
    latest = records[-1]
    table = latest.test
    detail = None
    referral = None
    if latest.test_scores:  # the probabilities that prediction gives, not those of training's lower precision
        answers = Answers(**dict(latest.test_scores))
        table = answers.confusion()
        detail = by_class(answers, classes)
        referral = measure(answers, Rubric(classes, classes, state.referral)).get("referral")
    summary = Summary(
        run=checkpoint.run,
        method=checkpoint.method,
        about=(kind.__doc__ or "").strip().split("\n")[0],
        engine=engine,
        classes=classes,
        rounds_completed=len(checkpoint.history[1:]),
        rounds_planned=settings.planned_rounds if kind.trains else 0,
        trains_in_rounds=isinstance(settings, TrainingSettings),
        sites={site: _site_summary(site, n, state, latest) for site, n in checkpoint.samples.items()},
        test=scores(table),
        test_confusion=None if table is None else table.tolist(),
        test_detail=detail,
        test_referral=referral,
        evaluation=state.evaluation,
        held_back=_held_back_scores(latest, state),
        opening=_stage(records[0]),
        missing=[Absence(round=r.round, site=site, reason=why) for r in records for site, why in r.missing.items()],
        notes=state.notes,
        privacy=_privacy(checkpoint, settings),
    )
    if "inventory" in summary.opening.measures:
        summary.inventory = StudyHoldings.model_validate(summary.opening.measures.pop("inventory"))
    for name in checkpoint.without_patient_ids:
        summary.sites[name].patient_ids = False
    if closing:
        summary.closing = _stage(closing)
        summary.worst_site = _worst_site(summary)
        summary.notes = _majority_class_notes(table, closing, classes) + summary.notes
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


def _save_model(folder: Path, checkpoint: Checkpoint, settings: RunSettings, state: State, summary: Summary) -> None:
    classes = settings.classes or []
    origin: dict[str, Any] = {
        "run": checkpoint.run,
        "method": checkpoint.method,
        "audit": list(_heads(checkpoint.history[-1:])),
        cautions.RECORD_KEY: cautions.cautions(summary),
    }
    if settings.privacy_budget:
        origin["epsilon"], origin["delta"] = settings.privacy_budget
    rule = state.volume_rule()
    if rule:
        origin |= rule.as_record(classes)
    if state.referral:
        origin |= state.referral.as_record()
    if state.earlier_runs:
        origin["earlier_runs"] = state.earlier_runs
    save_model(
        folder,
        state.weights,
        backbone=settings.network,
        head=state.head_kind,
        classes=classes,
        preparation=settings.preparation,
        origin=origin,
        class_map=settings.class_map,
    )


def write_results(
    folder: Path, checkpoint: Checkpoint, settings: RunSettings, state: State, closing: RoundRecord, engine: str
) -> Summary:
    """Write the model and the last audit heads, and return the summary for `publish_summary`."""
    _write_history(folder, checkpoint, state, closing)
    summary = _summary(checkpoint, state, engine, closing)
    if state.weights:
        _save_model(folder / "model", checkpoint, settings, state, summary)
    return summary


def publish_summary(folder: Path, summary: Summary) -> None:
    """Write the summary, which marks the run as finished, and then the report."""
    write_json(folder / SUMMARY, summary.as_json(), Version.SUMMARY)
    (folder / PROGRESS).unlink(missing_ok=True)
    try_report(folder)
