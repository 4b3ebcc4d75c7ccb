"""The rate and peak memory of `octfl data fetch` from a local Orthanc, against a bare download of the same volumes."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid

from benchmarks.support.commands import octfl_cost
from benchmarks.support.orthanc import running_orthanc
from benchmarks.support.results import Case, Row, print_table

SEEDS = ()
_SHAPE = (8, 256, 256)
# It lists the instances in one request, and writes each reply to disk as it comes, with no check and no sync.
_BARE_DOWNLOAD = """
import sys, requests
session = requests.Session()
session.trust_env = False
accept = {"Accept": 'multipart/related; type="application/dicom"; transfer-syntax=*'}
for number, found in enumerate(session.get(f"{sys.argv[1]}/instances?Modality=OPT").json()):
    study, series, instance = (found[tag]["Value"][0] for tag in ("0020000D", "0020000E", "00080018"))
    reply = session.get(f"{sys.argv[1]}/studies/{study}/series/{series}/instances/{instance}", headers=accept)
    reply.raise_for_status()
    with open(f"{number}.part", "wb") as file:
        file.write(reply.content)
"""


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    yield {"volumes": 1000}


def _volume(number: int, year: int) -> Dataset:
    dataset = Dataset()
    dataset.SOPClassUID = uid.OphthalmicTomographyImageStorage
    dataset.Modality = "OPT"
    dataset.PatientID = f"P{number // 2}"
    dataset.StudyDate = f"{year}0101"
    dataset.StudyInstanceUID = uid.generate_uid()
    dataset.SeriesInstanceUID = uid.generate_uid()
    dataset.set_pixel_data(np.random.default_rng(number).integers(0, 256, _SHAPE, np.uint8), "MONOCHROME2", 8)
    return dataset


def _bare_seconds(url: str, folder: Path) -> float:
    folder.mkdir()
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", _BARE_DOWNLOAD, url], cwd=folder, check=True)
    return round(time.perf_counter() - began, 2)


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    """Time both as whole commands, the bare download before and after the fetch. A tenth is fetched for its memory."""
    with running_orthanc(scratch) as orthanc:
        for number in range(case["volumes"]):
            orthanc.store(_volume(number, year=2020 if number < case["volumes"] // 10 else 2021))
        tenth = octfl_cost(f"data fetch {orthanc.url} --out tenth --until 2020-12-31", scratch)
        before = _bare_seconds(orthanc.url, scratch / "before")
        whole = octfl_cost(f"data fetch {orthanc.url} --out whole", scratch)
        after = _bare_seconds(orthanc.url, scratch / "after")
    files = list((scratch / "whole").glob("*/*.dcm"))
    if len(files) != case["volumes"]:
        sys.exit(f"Only {len(files)} volumes came.")
    mib = round(sum(file.stat().st_size for file in files) / 2**20)
    return {"mib": mib, "bare_seconds": [before, after], "fetch": whole, "tenth": tenth}


def report(rows: list[Row]) -> None:
    header = ["volumes", "MiB", "bare, s", "fetch, s", "share of the bare rate", "peak, MiB", "peak for a tenth, MiB"]
    lines = []
    for row in rows:
        bare = float(np.mean(row["bare_seconds"]))
        seconds = row["fetch"]["seconds"]
        peaks = [row["fetch"]["peak_mib"], row["tenth"]["peak_mib"]]
        lines.append([row["case"]["volumes"], row["mib"], f"{bare:.1f}", seconds, f"{bare / seconds:.0%}", *peaks])
    print_table(header, lines)
