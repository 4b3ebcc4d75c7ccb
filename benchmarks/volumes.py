"""How the time for each scan, and the memory, of `concord-fast` grow with a site whose scans are in DICOM volumes.

The slices are Kermany's real scans. There are too few of those, so each is used several times, shifted sideways to
give it other pixels. That is good for timing, and for nothing else.
"""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from benchmarks.support.commands import devices, run_module
from benchmarks.support.federations import class_folders
from benchmarks.support.results import Case, Row, grouped, print_table

SEEDS = ()
_SLICES = 25
_SHAPE = (496, 512)
_SCANS_OF_THE_OTHER_SITE = 500


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for device, scans in product(devices(), (3000, 30_000)):
        yield {"device": device, "scans": scans}


def _slice(files: list[Path], number: int) -> bytes:
    """The JPEG of a class's slice of that number."""
    repeat, index = divmod(number, len(files))
    with Image.open(files[index]) as image:
        pixels = np.asarray(image.convert("L").resize(_SHAPE[::-1]))
    encoded = io.BytesIO()
    Image.fromarray(np.roll(pixels, repeat, axis=1)).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def _write_volume(path: Path, slices: list[bytes]) -> None:
    volume = pydicom.Dataset()
    volume.SOPClassUID = uid.OphthalmicTomographyImageStorage
    volume.PatientID = path.stem
    volume.set_pixel_data(np.zeros((len(slices), *_SHAPE), np.uint8), "MONOCHROME2", 8)
    volume.PixelData = encapsulate(slices)
    volume.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    path.parent.mkdir(parents=True, exist_ok=True)
    volume.save_as(path, enforce_file_format=True)


def _write_site(source: Path, site: Path, scans: int) -> None:
    """Write one volume for each patient, with equally many of each class."""
    classes = class_folders(source)
    with ThreadPoolExecutor() as pool:
        for name in classes:
            files = sorted((source / name).iterdir())
            for start in range(0, scans // len(classes), _SLICES):
                slices = pool.map(partial(_slice, files), range(start, start + _SLICES))
                _write_volume(site / name / f"{name}{start}.dcm", list(slices))


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """Run both sites and the coordinator in one process, from a cold cache. A site alone needs less memory."""
    _write_site(data / "kermany", scratch / "fed/large", case["scans"])
    _write_site(data / "kermany-train", scratch / "fed/small", _SCANS_OF_THE_OTHER_SITE)
    command = ["octfl", "simulate", "fed", "--method=concord-fast", "--engine=local", "--out=run"]
    return run_module(command, scratch, scratch / "cache", case["device"])


def _milliseconds_per_scan(row: Row, key: str) -> float:
    return 1000 * row[key] / (row["case"]["scans"] + _SCANS_OF_THE_OTHER_SITE)


def _against(row: Row, first: Row, key: str) -> str:
    milliseconds = _milliseconds_per_scan(row, key)
    return f"{milliseconds:.1f} ms ({milliseconds / _milliseconds_per_scan(first, key):.2f} times)"


def report(rows: list[Row]) -> None:
    lines = []
    for runs in grouped(rows, "device").values():
        for row in runs:
            times = [_against(row, runs[0], key) for key in ("seconds", "cpu_seconds")]
            lines.append([*row["case"].values(), *times, row["peak_mib"], row["other_cores"]])
    print_table(["device", "scans", "time for each", "processor time", "peak, MiB", "cores busy elsewhere"], lines)
