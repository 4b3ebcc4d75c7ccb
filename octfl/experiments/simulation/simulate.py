"""`octfl simulate`: a whole federation on this machine."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal

from octfl.common.errors import InputError
from octfl.common.startup import importing
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.methods.configuration import configure
from octfl.reporting.stored import RUN_LOCK
from octfl.storage.files import alone_in, require_new, require_outside

Engine = Literal["nvflare", "local"]


def simulate(
    federation: str | PathLike[str],
    *,
    out: str | PathLike[str],
    method: str | None = None,
    engine: Engine = "nvflare",
    config: str | PathLike[str] | None = None,
    resume: bool = False,
    sites_from: str | PathLike[str] | None = None,
    scores_only: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Run a method over a federation folder, and return the run's summary.

    Args:
        federation: One data folder per site, optionally `test/` and `truth.csv`. It is only read.
        out: The run's folder, which must be new unless `resume` is set.
        method: Its name. It may come from `config` instead.
        engine: `nvflare` starts NVFlare's simulator; `local` runs the sites in this process. The results are equal.
        config: A YAML file of settings, or the name of a preset.
        resume: Go on after the last finished round of the run in `out`.
        sites_from: An earlier run. The sites begin with a copy of its logs, decisions and withdrawals.
        scores_only: On the `local` engine, store no model, progress or TensorBoard events, as in a grid.
        **settings: Single settings, such as `rounds=20`, which outrank `config`.

    Raises:
        InputError: The data, the settings or `out` cannot be used.
        RunError: The run failed. What it finished can be resumed.
    """
    if engine not in ("nvflare", "local"):
        raise InputError(f"There is no engine '{engine}'. Use nvflare or local.")
    run = Path(out).absolute()
    if resume and sites_from is not None:
        raise InputError("A resumed run keeps its own sites' state. Drop --resume, or --sites-from.")
    if resume:
        checkpoint = Checkpoint.load(Path(out))
        name, chosen = configure(method, config, settings, {"method": checkpoint.method, **checkpoint.settings})
        chosen = checkpoint.continued_with(name, chosen)
    else:
        name, chosen = configure(method, config, settings)
    if chosen.resume_from or settings.get("resume_from"):
        raise InputError(
            "'resume_from' is for jobs. To continue a simulation, pass its folder as --out, with --resume."
        )
    require_outside(run, Path(federation))
    if run.is_file():
        require_new(Path(out))
    with alone_in(run, RUN_LOCK, f"Another run is using {out}. Wait for it to end, or choose another --out."):
        if not resume:
            remedy = (
                "Pass --resume to continue that run, or choose another --out, with --sites-from to keep its sites' "
                "decisions and withdrawals"
            )
            require_new(Path(out), remedy, besides=(RUN_LOCK, f".{CHECKPOINT}."))  # a kill can leave half a checkpoint
        with importing():  # only now, so that a wrong setting is refused without waiting for PyTorch
            from octfl.experiments.simulation.launch import launch

        earlier = None if sites_from is None else Path(sites_from)
        return launch(
            Path(federation), run, name, chosen, engine, resume=resume, sites_from=earlier, scores_only=scores_only
        )
