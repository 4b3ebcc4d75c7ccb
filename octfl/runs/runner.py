"""Running the coordinator under either engine, and writing the run's folder as it goes."""

import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from threadpoolctl import threadpool_limits

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import printable
from octfl.federation.config import CoordinatorConfig
from octfl.federation.method import State
from octfl.federation.server.attendance import Attendance
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.server.link import Link
from octfl.federation.server.rounds import Run
from octfl.federation.settings import RunSettings
from octfl.methods import find_method
from octfl.reporting.report import try_report
from octfl.reporting.summary import Summary
from octfl.reporting.tensorboard import TensorBoardWriter
from octfl.runs.folder import metrics_line, publish_summary, write_progress, write_results
from octfl.runs.interruptions import note_interruption

RUN_LOG = "run.log"


class _OneLineFormatter(logging.Formatter):
    """Formats a message as one line of `run.log`, with control characters escaped."""

    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)}\t{record.levelname}\t{printable(record.getMessage())}"


def new_run_id() -> str:
    """Make the id of a run on this machine."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def _log_round(settings: RunSettings, state: State, line: dict[str, Any]) -> None:
    if line["round"] == 0:
        if state.judgements:
            log.info("Noisy sites: %s", ", ".join(state.sites("noisy")) or "none")
        return
    parts = [f"Round {line['round']} of {settings.planned_rounds}: {line['seconds']:.1f} s"]
    if line.get("loss") is not None:
        parts.append(f"loss {line['loss']:.3f}")
    if line["test"]:
        parts.append(f"test accuracy {line['test']['accuracy']:.1%}")
    if any(line["edits"].values()):
        parts.append(f"{sum(line['edits'].values())} labels edited")
    log.info("%s", ", ".join(parts))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold the run's lock, and copy progress messages to its `run.log`."""
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError("Another process is working on this run. Wait for it to end, or stop it.") from None
    with held, closing(logging.FileHandler(folder / RUN_LOG, encoding="utf-8")) as handler:
        handler.setFormatter(_OneLineFormatter())
        log.addHandler(handler)
        try:
            yield
        finally:
            log.removeHandler(handler)


def _continued(folder: Path, method: str, settings: RunSettings) -> Checkpoint:
    checkpoint = Checkpoint.load(folder)
    checkpoint.settings = checkpoint.continued_with(method, settings).model_dump()
    return checkpoint


def _take_up(folder: Path, checkpoint: Checkpoint, engine: str) -> None:
    note_interruption(folder, len(checkpoint.history))
    if checkpoint.history:
        log.info("Resuming run %s after round %d", checkpoint.run, len(checkpoint.history) - 1)
        Checkpoint.load(folder).save(folder)  # in today's format, so that nothing stays which an upgrade drops
    else:
        write_progress(folder, checkpoint, State(), engine)


def finish_run(
    folder: Path,
    method: str,
    settings: RunSettings,
    link: Link,
    config: CoordinatorConfig,
    engine: str,
    publish: Callable[[Path, Summary], None] = publish_summary,
    *,
    scores_only: bool = False,
) -> None:
    """Finish the run whose checkpoint, which may be empty, is in `folder`, and hand its summary to `publish`.

    With `scores_only`, no model is stored, and only the checkpoint is written after each round.
    """
    with _locked(folder), closing(TensorBoardWriter(folder)) as board:

        def observe(saved: Checkpoint, state: State) -> None:
            line = metrics_line(saved.history[-1], state)
            if not scores_only:
                write_progress(folder, saved, state, engine)
                board.add(line)
            _log_round(settings, state, line)

        def attempt() -> Summary:
            checkpoint = _continued(folder, method, settings)
            with threadpool_limits(1, "blas"):  # NumPy's results then depend on neither engine nor cores
                state, last = Run(find_method(method), checkpoint, attendance, config, folder).finish(observe)
            final_settings = type(settings).model_validate(checkpoint.settings)
            if scores_only:
                state.weights = {}
            return write_results(folder, checkpoint, final_settings, state, last, engine)

        attendance = Attendance(link, settings.deadline)
        _take_up(folder, _continued(folder, method, settings), engine)
        try:
            summary = attendance.retry_for_lost_sites(attempt)
        except BaseException:
            try_report(folder)
            raise
        publish(folder, summary)
