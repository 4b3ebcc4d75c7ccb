"""Naming the machine that a measurement was made on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import psutil

from octfl.storage.files import usable_cores


def machine(device: str = "cpu") -> str:
    """Name the GPU if `device` stands for one, the processor, the cores in use, the memory and PyTorch's version."""
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"model name\s*: (.*)", info)
    memory = psutil.virtual_memory().total / 2**30
    parts = [name[1] if name else platform.processor(), f"{usable_cores()} cores", f"{memory:.0f} GiB"]
    return ", ".join([*_gpu(device), *parts, f"torch {version('torch')}"])


def _gpu(device: str) -> list[str]:
    if device == "cpu":
        return []
    import torch  # slow to import, and a CPU's name does without it

    return [torch.cuda.get_device_name(int(device.partition(":")[2] or 0))] if torch.cuda.is_available() else []
