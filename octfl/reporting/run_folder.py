"""The files of a run's folder. All but the summary and the model are rewritten from the checkpoint each round."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from octfl.federation.checkpoint import Checkpoint, RoundRecord
from octfl.federation.method import State
from octfl.federation.settings import Settings
from octfl.files import write_json, write_yaml
from octfl.models.saved import save_model
from octfl.reporting.lines import write_lines
from octfl.reporting.metrics import scores

SUMMARY, CONFIG, METRICS, HEADS = "summary.json", "config.yaml", "metrics.jsonl", "audit-heads.jsonl"


def held_back_scores(record: RoundRecord, state: State) -> dict[str, Any] | None:
    """Pooled over the sites whose labels are in no doubt, and apart from them over the others."""
    if not record.held_back:
        return None
    doubted = {*state.sites("noisy"), *(s for s, j in state.judgements.items() if j.evidence.get("table_needed"))}
    pools = {"unflagged": record.held_back.keys() - doubted, "flagged": record.held_back.keys() & doubted}
    return {name: _with_counts(np.sum([record.held_back[s] for s in sites], axis=0)) for name, sites in pools.items()}


def _with_counts(table: np.ndarray | None) -> dict[str, Any] | None:
    if table is None or not (found := scores(table)):
        return None
    return {**found, "samples": int(table.sum()), "confusion": table.tolist()}


def metrics_line(record: RoundRecord, state: State) -> dict[str, Any]:
    """One line of `metrics.jsonl`."""
    return {
        "round": record.round,
        "seconds": round(record.seconds, 3),
        **record.measures,
        "edits": {site: status.edits for site, status in record.audit.items()},
        "missing": record.missing,
        "test": scores(record.test),
        "held_back": held_back_scores(record, state),
    }


def _heads(records: Iterable[RoundRecord]) -> Iterator[dict[str, Any]]:
    for record in records:
        for site, status in sorted(record.audit.items()):
            yield {
                "round": record.round,
                "site": site,
                **status.model_dump(include={"length", "hash", "round_start", "labels"}),
            }


def write_progress(folder: Path, checkpoint: Checkpoint, state: State) -> None:
    """Bring the settings, metrics and audit heads up to the checkpoint."""
    (folder / SUMMARY).unlink(missing_ok=True)
    write_yaml(folder / CONFIG, {"method": checkpoint.method, **checkpoint.settings})
    write_lines(folder / METRICS, (metrics_line(record, state) for record in checkpoint.history[1:]))
    write_lines(folder / HEADS, _heads(checkpoint.history))


def _site_summary(site: str, samples: int, state: State, closing: RoundRecord) -> dict[str, Any]:
    judgement, status = state.judgements.get(site), closing.audit.get(site)
    return {
        "samples": samples,
        "verdict": judgement and judgement.verdict,
        "flagged": judgement is not None and judgement.verdict == "noisy",
        **{count: getattr(status, count, 0) for count in ("edits", "proposals", "suspects")},
        "reason": judgement and judgement.reason,
        "evidence": judgement and judgement.evidence,
        "held_back": _with_counts(closing.held_back.get(site)),
    }


def write_results(
    folder: Path, checkpoint: Checkpoint, settings: Settings, state: State, closing: RoundRecord, engine: str
) -> None:
    """Write the model, the last audit heads and, last of all, the summary."""
    write_progress(folder, checkpoint, state)
    records, classes = [*checkpoint.history, closing], settings.classes or []
    write_lines(folder / HEADS, _heads(records))
    if state.weights:
        save_model(
            folder / "model",
            state.weights,
            backbone=settings.backbone,
            classes=classes,
            preparation=settings.preparation,
            origin={"run": checkpoint.run, "method": checkpoint.method, "audit": list(_heads(records[-2:-1]))},
        )
    summary = {
        "run": checkpoint.run,
        "method": checkpoint.method,
        "engine": engine,
        "classes": classes,
        "rounds_completed": len(checkpoint.history) - 1,
        "sites": {site: _site_summary(site, n, state, closing) for site, n in checkpoint.samples.items()},
        "test": scores(closing.test),
        "test_confusion": None if closing.test is None else closing.test.tolist(),
        "held_back": held_back_scores(closing, state),
        "missing": [
            {"round": r.round, "site": site, "reason": why} for r in records for site, why in r.missing.items()
        ],
        "notes": state.notes,
    }
    write_json(folder / SUMMARY, summary)
