"""Naming the machine that a measurement was made on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from octfl.storage.files import usable_cores


def machine(device: str = "cpu") -> str:
    """Name the GPU if `device` stands for one, the processor, the cores in use, the memory and PyTorch's version."""
    memory = psutil.virtual_memory().total / 2**30
    parts = [_gpu(device), _processor(), f"{usable_cores()} cores", f"{memory:.0f} GiB", f"torch {version('torch')}"]
    return ", ".join(part for part in parts if part is not None)


def _processor() -> str:
    cpu_info = Path("/proc/cpuinfo")  # on Linux, platform.processor() gives only the architecture
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return model[1] if model else platform.processor()


def _gpu(device: str) -> str | None:
    if device == "cpu":
        return None
    import torch  # slow to import

    number = int(device.partition(":")[2] or 0)
    return torch.cuda.get_device_name(number) if torch.cuda.is_available() else None
