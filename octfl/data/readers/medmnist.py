"""OCTMNIST: one `.npz` of unrelated pictures and their labels. Nothing is unpickled, or held whole in memory."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from octfl.data.readers.findings import Refused
from octfl.data.readers.frame import DecodeOptions, Frame, Metadata, check_size

MAX_PICTURES = 500_000
_CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
_SUBSETS = ("train", "val", "test")
_NOT_OCTMNIST = "its arrays are not those of OCTMNIST; download it again"


def _header(array: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(array) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(array)
    if fortran_order or dtype.kind not in "iu" or not shape:
        raise Refused(_NOT_OCTMNIST)
    if shape[0] > MAX_PICTURES:
        raise Refused(f"its pictures are past the limit of {MAX_PICTURES:,}; download it again")
    return shape, dtype


def _labels(array: IO[bytes]) -> list[int]:
    shape, dtype = _header(array)
    labels = np.frombuffer(array.read(shape[0] * dtype.itemsize), dtype).tolist()
    if shape[1:] not in ((), (1,)) or not set(labels) <= set(range(len(_CLASSES))):
        raise Refused(_NOT_OCTMNIST)
    return labels


def read_octmnist(path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Read the training, validation and test pictures, numbered on in that order."""
    to_skip = options.first - 1
    with zipfile.ZipFile(path) as archive:
        for subset in _SUBSETS:
            with archive.open(f"{subset}_labels.npy") as column, archive.open(f"{subset}_images.npy") as images:
                labels = _labels(column)
                shape, dtype = _header(images)
                if len(shape) != 3 or shape[0] != len(labels) or dtype != np.uint8:
                    raise Refused(_NOT_OCTMNIST)
                _, height, width = shape
                check_size(height, width, 1)
                size = height * width
                if to_skip < len(labels):
                    images.seek(images.tell() + to_skip * size)
                for label in labels[to_skip:]:
                    pixels = np.frombuffer(images.read(size), np.uint8).reshape(height, width)
                    yield Frame(pixels, 255, Metadata(label=_CLASSES[label], subset=subset, unrelated_frames=True))
                to_skip = max(0, to_skip - len(labels))
