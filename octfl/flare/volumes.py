"""Whether a folder outlives a job. NVFlare's container launchers give each job an empty workspace, and then drop it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from nvflare.app_opt.job_launcher.study_runtime import STUDY_RUNTIME_FILE, StudyRuntime, load_study_runtime_file

from octfl.common.errors import InputError
from octfl.flare.kits import components_of

KUBERNETES = "k8s"
_DOCKER = "docker"
_SLURM = "slurm"
_IN_MEMORY = ("tmpfs", "ramfs")


def _studies(kit: Path, runtime: str) -> dict[str, StudyRuntime]:
    if not (kit / STUDY_RUNTIME_FILE).exists():
        return {}
    try:
        return load_study_runtime_file(str(kit / STUDY_RUNTIME_FILE), runtime)
    except ValueError as error:
        raise InputError(f"NVFlare cannot use the {error} Correct it.") from None


def _launcher_options(kit: Path, runtime: str) -> dict[str, Any] | None:
    """The arguments of the kit's launcher for that runtime, or None if it has no such launcher."""
    for name, component in components_of(kit).items():
        if name == f"{runtime}_launcher" or f".job_launcher.{runtime}" in component.get("path", ""):
            return component.get("args", {})
    return None


def _has_slurm_sandbox(kit: Path) -> bool:
    """Whether Slurm runs any study's jobs in Apptainer or Pyxis. A study's choice outranks the launcher's."""
    launcher = _launcher_options(kit, _SLURM)
    if launcher is None:
        return False
    options: dict[str, Any] = {"default": {}} | {name: study.slurm for name, study in _studies(kit, _SLURM).items()}
    return any((launcher | own).get("sandbox") != "none" for own in options.values())


def container_runtime(kit: Path) -> str | None:
    """`docker`, `k8s` or `slurm` if `nvflare deploy prepare` has set the kit to run each job in a container."""
    for runtime in (_DOCKER, KUBERNETES):
        if _launcher_options(kit, runtime) is not None:
            return runtime
    return _SLURM if _has_slurm_sandbox(kit) else None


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
    """A dataset of `study_runtime.yaml`. Its `source` is a claim's name for Kubernetes, and else a folder."""

    source: str
    mount: Path
    writable: bool
    has_image: bool


def volume_of(path: Path, kit: Path, runtime: str) -> Volume | None:
    """The volume in which a job's container finds `path`, if the kit declares one."""
    launcher = _launcher_options(kit, runtime) or {}
    for study in _studies(kit, runtime).values():
        for dataset in study.datasets:
            if path.is_relative_to(dataset.mount_path) and ".." not in path.parts:
                has_image = bool(study.container_image or study.pod_template or launcher.get("image"))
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
    if runtime != KUBERNETES and (kit / volume.source).resolve().is_relative_to(kit.resolve()):
        raise InputError(
            f"The source of '{setting}' is in the kit, which 'nvflare deploy prepare' deletes when it is run again. "
            f"In {STUDY_RUNTIME_FILE}, give the absolute path of a folder outside it."
        )
    if not volume.has_image:
        raise InputError(
            f"{STUDY_RUNTIME_FILE} names no image for jobs. Set the study's container.image to one with octfl."
        )
    return volume


def on_host(path: Path, kit: Path, runtime: str) -> Path:
    """Where the host has a path of a job's container. One that is on no volume stays as it is."""
    volume = volume_of(path, kit, runtime)
    return Path(volume.source) / path.relative_to(volume.mount) if volume else path
