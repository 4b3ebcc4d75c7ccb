"""`octfl simulate`: a whole federation on this machine."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal

from octfl.common.errors import InputError
from octfl.common.startup import importing
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.methods.configuration import configure
from octfl.storage.files import alone_in, require_new, require_outside

Engine = Literal["nvflare", "local"]
_LOCK = ".simulation.lock"


def simulate(
    federation: str | PathLike[str],
    *,
    out: str | PathLike[str],
    method: str | None = None,
    engine: Engine = "nvflare",
    config: str | PathLike[str] | None = None,
    resume: bool = False,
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
        **settings: Single settings, such as `rounds=20`, which outrank `config`.

    Raises:
        InputError: The data, the settings or `out` cannot be used.
        RunError: The run failed. What it finished can be resumed.
    """
    if engine not in ("nvflare", "local"):
        raise InputError(f"There is no engine '{engine}'. Use nvflare or local.")
    run = Path(out).absolute()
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
    with alone_in(run, _LOCK, f"Another run is using {out}. Wait for it to end, or choose another --out."):
        if not resume:
            remedy = "Choose another --out, or pass --resume to continue that run"
            require_new(Path(out), remedy, besides=(_LOCK, f".{CHECKPOINT}."))  # a kill can leave half a checkpoint
        with importing():  # only now, so that a wrong setting is refused without waiting for PyTorch
            from octfl.experiments.simulation.launch import launch

        return launch(Path(federation), run, name, chosen, engine, resume=resume)
