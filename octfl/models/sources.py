"""Pretrained weights: from the Hugging Face Hub at a pinned revision, or from a file."""

import hashlib
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from octfl.common.errors import InputError
from octfl.common.text import printable, some

Tensors = dict[str, torch.Tensor]
_HUB_FILE = "model.safetensors"


class HubFile(NamedTuple):
    """The `model.safetensors` of one revision of a repository, and its SHA-256."""

    repository: str
    revision: str
    sha256: str


RESNET18 = HubFile(
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
)
DINOV2_SMALL = HubFile(
    "facebook/dinov2-small",
    "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)


def download(file: HubFile, remedy: str) -> Tensors:
    """Read the file from the Hub's cache, which needs the network only the first time."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    # A download calls the Hub even if the file is in the cache.
    cached = try_to_load_from_cache(file.repository, _HUB_FILE, revision=file.revision)
    try:
        path = Path(cached or hf_hub_download(file.repository, _HUB_FILE, revision=file.revision))
    except Exception as error:  # each HTTP client has errors of its own
        raise InputError(
            f"The weights of {file.repository} could not be downloaded ({type(error).__name__}). {remedy}"
        ) from error
    with path.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != file.sha256:
            raise InputError(f"{path.resolve()} does not have the hash of {file.repository}. Delete it, and try again.")
    return load_file(path)


def _flattened(content: object, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield name, content
    elif isinstance(content, Mapping):
        for key, item in content.items():
            yield from _flattened(item, f"{name}.{key}" if name else str(key))


class _Ignored:
    """Stands in for each class and function that a checkpoint names beside its tensors, so that none of them runs."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_tensors(path: Path) -> Tensors:
    """Read a `.safetensors` file, or a PyTorch file without running code from it. Nested keys are joined by dots.

    A training script also saves things such as its arguments and NumPy numbers. Those are passed over.
    """
    foreign: list[str] = []
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if zipfile.is_zipfile(path):  # PyTorch cannot list the names in its format from before 1.6
            foreign = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        stand_ins: list[Any] = [(_Ignored, name) for name in {*foreign, "argparse.Namespace"}]
        with torch.serialization.safe_globals(stand_ins):
            tensors = dict(_flattened(torch.load(path, "cpu", weights_only=True)))
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise _unreadable(path, type(error).__name__, foreign) from error
    if not tensors:
        raise _unreadable(path, "no mapping of tensors", foreign)
    return tensors


def _unreadable(path: Path, cause: str, foreign: list[str]) -> InputError:
    objects = f" It holds objects that only code could rebuild: {printable(some(foreign))}." if foreign else ""
    return InputError(
        f"Cannot read weights from {path} ({cause}).{objects} Give a .safetensors or .pth file of tensors, as "
        "torch.save(network.state_dict(), FILE) writes."
    )
