"""OCTMNIST: one `.npz` of unrelated pictures and their labels. Nothing is unpickled, or held whole in memory."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from octfl.data.readers.frame import DecodeOptions, Frame, Metadata, Refused, check_size

MAX_PICTURES = 500_000
_CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
_SUBSETS = ("train", "val", "test")
_UNLIKE = "its arrays are not those of OCTMNIST; download it again"


def _header(array: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    read = npy.read_array_header_1_0 if npy.read_magic(array) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = read(array)
    if by_column or dtype.kind not in "iu" or not shape:
        raise Refused(_UNLIKE)
    if shape[0] > MAX_PICTURES:
        raise Refused(f"its pictures are past the limit of {MAX_PICTURES:,}; download it again")
    return shape, dtype


def _labels(array: IO[bytes]) -> list[int]:
    shape, dtype = _header(array)
    labels = np.frombuffer(array.read(shape[0] * dtype.itemsize), dtype).tolist()
    if shape[1:] not in ((), (1,)) or not set(labels) <= set(range(len(_CLASSES))):
        raise Refused(_UNLIKE)
    return labels


def read_octmnist(path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Read the training, validation and test pictures, numbered on in that order."""
    before = options.first - 1
    with zipfile.ZipFile(path) as archive:
        for subset in _SUBSETS:
            with archive.open(f"{subset}_labels.npy") as column, archive.open(f"{subset}_images.npy") as images:
                labels, (shape, dtype) = _labels(column), _header(images)
                if len(shape) != 3 or shape[0] != len(labels) or dtype != np.uint8:
                    raise Refused(_UNLIKE)
                check_size(shape[1], shape[2], 1)
                size = shape[1] * shape[2]
                if before < len(labels):
                    images.seek(images.tell() + before * size)
                for label in labels[before:]:
                    pixels = np.frombuffer(images.read(size), np.uint8).reshape(shape[1:])
                    yield Frame(pixels, 255, Metadata(label=_CLASSES[label], subset=subset, alone=True))
                before = max(0, before - len(labels))
