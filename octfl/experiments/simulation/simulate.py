"""`octfl simulate`: a whole federation on this machine."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal

from octfl.errors import InputError
from octfl.federation.server.checkpoint import Checkpoint
from octfl.files import require_new
from octfl.methods.configuration import configure
from octfl.startup import importing

Engine = Literal["nvflare", "local"]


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
    if resume:
        checkpoint = Checkpoint.load(Path(out))
        name, chosen = configure(method, config, settings, {"method": checkpoint.method, **checkpoint.settings})
        chosen = checkpoint.continued_with(name, chosen)
    else:
        name, chosen = configure(method, config, settings)
        require_new(Path(out), "Choose another --out, or pass --resume to continue that run")
    if chosen.resume_from or settings.get("resume_from"):
        raise InputError(
            "'resume_from' is for jobs. To continue a simulation, pass its folder as --out, with --resume."
        )

    with importing():  # only now, so that a wrong setting is refused without waiting for PyTorch
        from octfl.experiments.simulation.launch import launch

    return launch(Path(federation), Path(out).absolute(), name, chosen, engine, resume=resume)
