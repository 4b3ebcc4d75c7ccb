"""Running the coordinator under either engine, and writing the run's folder as it goes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from octfl.federation.checkpoint import Checkpoint
from octfl.federation.exchange import Link
from octfl.federation.method import State
from octfl.federation.places import CoordinatorConfig
from octfl.federation.rounds import Run
from octfl.methods import find_method
from octfl.progress import log
from octfl.reporting.run_folder import metrics_line, write_progress, write_results

Listener = Callable[[dict[str, Any]], None]


def _tell(checkpoint: Checkpoint, state: State, line: dict[str, Any]) -> None:
    if line["round"] == 0:
        for verdict in ("noisy", "undetermined") if state.judgements else ():
            log.info("Sites found %s: %s", verdict, ", ".join(state.sites(verdict)) or "none")
        return
    parts = [f"Round {line['round']} of {checkpoint.settings['rounds']}: {line['seconds']:.1f} s"]
    if line.get("loss") is not None:
        parts.append(f"loss {line['loss']:.3f}")
    if line["test"]:
        parts.append(f"test accuracy {line['test']['accuracy']:.1%}")
    if any(line["edits"].values()):
        parts.append(f"{sum(line['edits'].values())} labels edited")
    log.info("%s", ", ".join(parts))


def conduct(
    folder: Path, link: Link, config: CoordinatorConfig, engine: str, listener: Listener | None = None
) -> dict[str, Any]:
    """Finish the run whose checkpoint is in `folder`, and return its summary. `listener` hears each round's metrics."""
    checkpoint = Checkpoint.load(folder)
    kind = find_method(checkpoint.method)

    def observe(saved: Checkpoint, state: State) -> None:
        write_progress(folder, saved, state)
        line = metrics_line(saved.history[-1], state)
        _tell(saved, state, line)
        if listener:
            listener(line)

    with threadpool_limits(1, "blas"):  # NumPy's results then depend on neither engine nor cores
        state, closing = Run(kind, checkpoint, link, config, folder).finish(observe)
    return write_results(folder, checkpoint, kind.settings_type.model_validate(checkpoint.settings), state, closing, engine)
