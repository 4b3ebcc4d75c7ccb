"""Which GPU a site's job process uses. NVFlare reserves one by hiding the others, in `CUDA_VISIBLE_DEVICES`."""

import os
from contextlib import suppress
from typing import Any

import psutil
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.resource_managers.gpu_resource_manager import GPUResourceManager
from nvflare.utils.job_launcher_utils import get_resource_manager_spec

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_RESERVED_SHARE = 9 / 16  # over half, so that no second job fits; not all, since NVFlare wants that much to be free


class ExclusiveGPUs(GPUResourceManager):
    """NVFlare's manager, except that a job which asks for no amount of memory shares its GPU with no other such job.

    A job cannot name an amount for sites that it does not know, and NVFlare gives every job that names none GPU 0.
    """

    def __init__(self, num_of_gpus: int, mem_per_gpu_in_GiB: float, **options: Any) -> None:
        capacity = mem_per_gpu_in_GiB or 1
        super().__init__(num_of_gpus, capacity, **options)
        self._reserved_memory = capacity * _RESERVED_SHARE

    def check_resources(self, resource_requirement: dict[str, Any], fl_ctx: FLContext) -> tuple[bool, str]:
        if resource_requirement.get(self.num_gpu_key) and not resource_requirement.get(self.gpu_mem_key):
            resource_requirement = resource_requirement | {self.gpu_mem_key: self._reserved_memory}
        return super().check_resources(resource_requirement, fl_ctx)


def reserves_gpu(meta: dict[str, Any], site: str) -> bool:
    """Whether the job with this metadata has NVFlare reserve a GPU at the site."""
    return bool(get_resource_manager_spec(meta, site).get("num_of_gpus"))


def device_for(requested: str, *, reserved: bool) -> str:
    """Map a requested device to the one to use. A reserved GPU is cuda:0, whatever its number on the machine."""
    return "cuda:0" if reserved and requested.startswith("cuda") else requested


def restore_visible_gpus() -> None:
    """Make the GPUs that the site started with visible again. NVFlare passes its last reservation to later jobs."""
    with suppress(psutil.Error):
        initial_environment = psutil.Process(os.getppid()).environ()
        os.environ.pop(_VISIBLE_DEVICES, None)
        if _VISIBLE_DEVICES in initial_environment:
            os.environ[_VISIBLE_DEVICES] = initial_environment[_VISIBLE_DEVICES]
