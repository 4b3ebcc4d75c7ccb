"""Choosing the device, the precision and the number of threads."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeVar

import numpy as np
import torch

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cache.store import Rows
from octfl.storage.files import usable_cores
from octfl.training.features import Features

ModuleT = TypeVar("ModuleT", bound=torch.nn.Module)
_MOST_BYTES_ON_DEVICE = 2**30
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


@cache
def _keep_freed_memory() -> None:
    """Stop glibc from handing activations back to the kernel after every step, only to fault them in again."""
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_MMAP_THRESHOLD, 2**30)
        mallopt(_M_TOP_PAD, 2**26)


@dataclass(frozen=True)
class OnDevice:
    """Prepared scans, (N, H, W) uint8, in the device's memory."""

    pixels: torch.Tensor

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: np.ndarray | slice) -> torch.Tensor:
        if isinstance(index, slice):
            return self.pixels[index]
        return self.pixels.index_select(0, torch.from_numpy(index).to(self.pixels.device, non_blocking=True))


Images = Rows | OnDevice | Features


@dataclass(frozen=True)
class Compute:
    """The device that networks run on, and their reduced precision, if any."""

    device: torch.device
    autocast_type: torch.dtype | None

    @property
    def precision(self) -> str:
        """The name of the type that `autocast` computes in."""
        return str(self.autocast_type or torch.float32).removeprefix("torch.")

    @cached_property
    def scaler(self) -> torch.amp.GradScaler:
        """The loss scaler for float16. It lasts across rounds, since a new one skips steps until it finds its scale."""
        return torch.amp.GradScaler(self.device.type, enabled=self.autocast_type == torch.float16)

    def autocast(self) -> AbstractContextManager[object]:
        """The context for forward passes in training.

        Its cache is off: some versions of PyTorch would reuse the weights cast for a pass without gradients.
        """
        return torch.autocast(self.device.type, self.autocast_type, self.autocast_type is not None, cache_enabled=False)

    def place(self, model: ModuleT) -> ModuleT:
        """Move a model to the device, channels last."""
        return model.to(device=self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        """Put an array on the device, with floats as float32."""
        tensor = torch.from_numpy(values)
        return (tensor.float() if tensor.is_floating_point() else tensor).to(self.device, non_blocking=True)

    def images(self, pixels: np.ndarray | torch.Tensor) -> torch.Tensor:
        """Convert pixels, (B, H, W) uint8, to images on the device, (B, 1, H, W) between 0 and 1.

        A batch of `Features` is ready as it is.
        """
        if isinstance(pixels, torch.Tensor) and pixels.is_floating_point():
            return pixels
        return (self.tensor(pixels) if isinstance(pixels, np.ndarray) else pixels).unsqueeze(1).float().div_(255)

    def hold(self, rows: Rows) -> Images:
        """Keep scans that will be read many times in a GPU's own memory, if they are few enough."""
        if self.device.type == "cpu" or len(rows) * rows.array[:1].nbytes > _MOST_BYTES_ON_DEVICE:
            return rows
        return OnDevice(self.tensor(rows[:]))


def use_threads(threads: int) -> None:
    """Set PyTorch's number of CPU threads, on which the last bits of its results depend."""
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@contextmanager
def on_all_cores() -> Iterator[None]:
    """Give PyTorch every core for a block. Sites in the same process leave it with one site's share."""
    before = torch.get_num_threads()
    torch.set_num_threads(usable_cores())
    try:
        yield
    finally:
        torch.set_num_threads(before)


def gpu_count() -> int:
    """The number of GPUs that PyTorch can use."""
    return torch.cuda.device_count()


def _fault_of(gpu: torch.device) -> str | None:
    """Why a GPU cannot run a convolution, if it cannot. PyTorch also counts those that it has no kernels for."""
    try:
        ones = torch.ones(1, 1, 3, 3, device=gpu)
        torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises the second
        return str(error).strip().partition("\n")[0]
    return None


def _on_cpu() -> Compute:
    """Use bf16 only where the CPU has instructions for it. Emulated bf16 is far slower than float32."""
    capabilities = torch.cpu.get_capabilities()
    native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return Compute(torch.device("cpu"), torch.bfloat16 if native else None)


def _compute_float32_in_full() -> None:
    """Turn TF32 off, with which a GPU rounds float32 to ten bits. Only `Compute.autocast` may lower the precision.

    PyTorch has these switches only for the whole process, in which several sites may be at work.
    """
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")


def choose_compute(device: str) -> Compute:
    """Resolve `auto`, `cpu`, `cuda` or `cuda:N`, and pick the precision that suits it."""
    _keep_freed_memory()
    _compute_float32_in_full()
    torch.backends.cudnn.deterministic = True  # so that a round that is repeated gives the same weights
    gpus = 0 if device == "cpu" else gpu_count()
    if device == "cpu" or (device == "auto" and not gpus):
        return _on_cpu()
    gpu = torch.device("cuda", int(device.partition(":")[2] or 0))
    if gpu.index >= gpus:
        raise InputError(f"The device is '{device}', but PyTorch finds {gpus} GPUs. Set 'device' to auto or cpu.")
    fault = _fault_of(gpu)
    if fault:
        cause = f"This PyTorch cannot use {gpu} ({fault})"
        remedy = "Install a build of PyTorch for that GPU and driver"
        if device != "auto":
            raise InputError(f"{cause}. {remedy}, or set 'device' to cpu.")
        log.warning("%s, so the CPU does the work. %s.", cause, remedy)
        return _on_cpu()
    with torch.cuda.device(gpu):
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    return Compute(gpu, torch.bfloat16 if native else torch.float16)
