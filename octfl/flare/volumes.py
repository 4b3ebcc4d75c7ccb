"""Whether a folder outlives a job. NVFlare's container launchers give each job an empty workspace, and then drop it."""

from dataclasses import dataclass
from pathlib import Path

import psutil
from nvflare.app_opt.job_launcher.study_runtime import STUDY_RUNTIME_FILE, load_study_runtime_file

from octfl.common.errors import InputError
from octfl.flare.kits import components_of

DOCKER = "docker"
KUBERNETES = "k8s"
_IN_MEMORY = ("tmpfs", "ramfs")


def container_runtime(kit: Path) -> str | None:
    """`docker` or `k8s` if `nvflare deploy prepare` has set the kit to run each job in a container."""
    components = components_of(kit)
    return next((runtime for runtime in (DOCKER, KUBERNETES) if f"{runtime}_launcher" in components), None)


def volume_remedy(setting: str, mode: str = "rw") -> str:
    """How to give a job's container the folder that a setting names."""
    return (
        f'Add "{setting}: {{source: FOLDER_OR_CLAIM, mode: {mode}}}" under studies.default.datasets in '
        f"{STUDY_RUNTIME_FILE}, and set '{setting}' to /data/default/{setting}."
    )


def _mount_of(folder: Path) -> tuple[Path, str]:
    """The mount point that holds a folder, and the type of its file system."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    point = next((path for path in (folder, *folder.parents) if path in types), Path("/"))
    return point, types.get(point, "")


def require_lasting(folder: Path, setting: str, kit: Path) -> None:
    """Refuse a folder that is lost when the job ends or the kit restarts. Call it where the job runs."""
    folder = folder.resolve()
    kit = kit.resolve()
    mount, file_system = _mount_of(folder)
    in_memory = file_system in _IN_MEMORY
    if container_runtime(kit) and (in_memory or mount == Path("/") or folder.is_relative_to(kit)):
        raise InputError(f"'{setting}' is {folder}, which is lost with the job's container. {volume_remedy(setting)}")
    kit_mount, _ = _mount_of((kit / "startup").resolve())
    if in_memory and mount != kit_mount:  # a kit that is itself in memory is not meant to last
        raise InputError(f"'{setting}' is {folder}, which is held in memory ({file_system}). Move it to a disk.")
    copy = kit / "kit"  # with NVFL_WORKSPACE set, start.sh works on a copy of the kit
    if (kit / "local").resolve() == copy / "local" and folder.is_relative_to(copy):
        raise InputError(f"'{setting}' is {folder}, which NVFlare deletes at each start. Give a path outside the kit.")


@dataclass(frozen=True)
class Volume:
    """A dataset of `study_runtime.yaml`. Its `source` is a folder of the host for Docker, and else a claim's name."""

    source: str
    mount: Path
    writable: bool
    has_image: bool


def volume_of(path: Path, kit: Path, runtime: str) -> Volume | None:
    """The volume in which a job's container finds `path`, if the kit declares one."""
    if not (kit / STUDY_RUNTIME_FILE).exists():
        return None
    try:
        studies = load_study_runtime_file(str(kit / STUDY_RUNTIME_FILE), runtime)
    except ValueError as error:
        raise InputError(f"NVFlare cannot use the {error} Correct it.") from None
    for study in studies.values():
        for dataset in study.datasets:
            if path.is_relative_to(dataset.mount_path) and ".." not in path.parts:
                has_image = bool(study.container_image or study.pod_template)
                return Volume(dataset.source, Path(dataset.mount_path), not dataset.read_only, has_image)
    return None


def lasting_volume(folder: Path, setting: str, kit: Path, runtime: str) -> Volume:
    """The volume that keeps a folder between jobs. Call it outside the job's container."""
    volume = volume_of(folder, kit, runtime)
    if volume is None or not volume.writable:
        raise InputError(
            f"'{setting}' is on no volume that jobs can write to, so each job would start without what earlier ones "
            f"stored. {volume_remedy(setting)}"
        )
    if runtime == DOCKER and (kit / volume.source).resolve().is_relative_to(kit.resolve()):
        raise InputError(
            f"The source of '{setting}' is in the kit, which 'nvflare deploy prepare' deletes when it is run again. "
            f"In {STUDY_RUNTIME_FILE}, give the absolute path of a folder outside it."
        )
    if not volume.has_image:
        raise InputError(
            f"{STUDY_RUNTIME_FILE} names no image for jobs. Set the study's container.image to one with octfl."
        )
    return volume


def on_docker_host(path: Path, kit: Path) -> Path:
    """Where the host has a path of a job's container. One that is on no volume stays as it is."""
    volume = volume_of(path, kit, DOCKER)
    return Path(volume.source) / path.relative_to(volume.mount) if volume else path
