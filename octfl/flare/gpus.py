"""Which GPU a site's job process uses. NVFlare reserves one by hiding the others, in `CUDA_VISIBLE_DEVICES`."""

import os
from contextlib import suppress
from typing import Any

import psutil
from nvflare.utils.job_launcher_utils import get_resource_manager_spec

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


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
