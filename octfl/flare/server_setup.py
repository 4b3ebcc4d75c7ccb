"""`octfl server init`: making any kit of NVFlare's ready to coordinate octfl's jobs."""

from os import PathLike
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.federation.config import CoordinatorConfig
from octfl.flare.hardening import harden_kit
from octfl.flare.kits import log_changes, startup_config
from octfl.flare.names import COORDINATOR_FILE
from octfl.flare.volumes import container_runtime, lasting_volume


def init_server(kit: str | PathLike[str]) -> Path:
    """Give the server's kit octfl's policy and a `coordinator.yaml`, log each change, and return that file's path.

    Args:
        kit: The folder above `startup/`, from `nvflare provision`, `nvflare poc prepare` or `nvflare deploy prepare`.
    """
    kit = Path(kit)
    startup_config(kit, "server")  # raises unless it is the server's kit
    log_changes(harden_kit(kit, "server", keep_copies=True))
    coordinator_file = kit / "local" / COORDINATOR_FILE
    runs = CoordinatorConfig.read(coordinator_file).runs
    runtime = container_runtime(kit)
    if runtime:
        try:
            lasting_volume(runs, "runs", kit, runtime)
        except InputError as error:
            log.warning("%s: %s Until then, jobs fail.", coordinator_file, error)
    return coordinator_file
