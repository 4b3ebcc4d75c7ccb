"""The rule for upright B-scans: its false alarms on real scans, and how many spoiled copies it recognises."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.support.federations import DATA_SETS
from benchmarks.support.results import Case, Row, print_table
from octfl.data.readers import appearance, read_frames
from octfl.data.readers.findings import Flaw

SEEDS = ()
_SPOIL_EVERY = 8


def _mask(scan: np.ndarray) -> np.ndarray:
    smooth = np.asarray(Image.fromarray(scan).filter(ImageFilter.BoxBlur(6)))
    return (np.digitize(smooth, [70, 110, 150]) * 85).astype(np.uint8)


def _mask_as_jpeg(scan: np.ndarray) -> np.ndarray:
    encoded = io.BytesIO()
    Image.fromarray(_mask(scan)).save(encoded, "JPEG")
    return np.asarray(Image.open(encoded))


_SPOILED: dict[str, tuple[Callable[[np.ndarray], np.ndarray], Flaw]] = {
    "on its side": (np.rot90, Flaw.SIDEWAYS),
    "upside down": (np.flipud, Flaw.UPSIDE_DOWN),
    "inverted": (np.invert, Flaw.INVERTED),
    "a mask": (_mask, Flaw.DRAWN),
    "a mask, as JPEG": (_mask_as_jpeg, Flaw.DRAWN),
}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for data in DATA_SETS:
        yield {"data": data}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    row = dict.fromkeys(["scans", "false alarms", "spoiled", *_SPOILED], 0)
    for number, path in enumerate(sorted((data / case["data"]).glob("*/*.jpeg"))):
        (frame,) = read_frames(path)
        scan = frame.pixels
        row["scans"] += 1
        row["false alarms"] += bool(appearance.find_flaw(scan, 255) or appearance.is_dim(scan, 255) or frame.flaw)
        if number % _SPOIL_EVERY == 0:
            row["spoiled"] += 1
            for name, (spoil, expected) in _SPOILED.items():
                row[name] += appearance.find_flaw(spoil(scan), 255) == expected
    return row


def report(rows: list[Row]) -> None:
    counts = ["scans", "false alarms", "spoiled", *_SPOILED]
    print_table(["data", *counts], [[row["case"]["data"], *(row[count] for count in counts)] for row in rows])
