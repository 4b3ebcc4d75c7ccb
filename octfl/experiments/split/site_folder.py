"""Writing some of an inventory's scans as a data folder of their own."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from octfl.data.cases import case_numbers, members
from octfl.data.options import READING_FILE, Reading
from octfl.data.readers import loaded_frames
from octfl.data.records import Inventory, Scan
from octfl.storage.files import save_csv, write_yaml
from octfl.storage.versions import Version

_STILL_NEEDED = {"classes", "load_burned_in", "load_circle_scans", "load_secondary_captures"}


def _pictures(folder: Path, scans: list[Scan]) -> Iterator[tuple[int, Image.Image]]:
    """Some frames of one file, cropped, at 8 or 16 bits."""
    wanted = {scan.frame for scan in scans}
    frames = loaded_frames(folder, scans[0].file, scans[0].crop, min(wanted))
    for number, frame in zip(range(min(wanted), max(wanted) + 1), frames, strict=False):
        if number in wanted:
            pixels = frame.pixels if frame.white == 255 else np.rint(frame.scaled() * 65535).astype(np.uint16)
            yield number, Image.fromarray(pixels)


def _class_folder(label: str | None) -> str:
    return re.sub(r"[^\w +-]", "_", label or "unlabelled")


def _new(folder: Path, within: str, name: str) -> str:
    """A path `within` the folder that no file has yet."""
    path = PurePosixPath(within, name)
    while (folder / path).exists():
        path = path.with_name(f"_{path.name}")
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def _write_reading(folder: Path, reading: Reading, **more: str) -> None:
    if options := reading.model_dump(mode="json", include=_STILL_NEEDED, exclude_defaults=True) | more:
        write_yaml(folder / READING_FILE, options, Version.READING_OPTIONS)


def write_case_folder(
    folder: Path, inventory: Inventory, cases: Sequence[tuple[str, Sequence[Scan], str | None]], reading: Reading
) -> list[list[tuple[str, int]]]:
    """Write each case's slices into a folder of its name, and return their files and frames.

    `labels.csv` has a row for each case, as a patient of its own. A slice's name is its place, then its scan's.
    """
    written = []
    for name, scans, _ in cases:
        (folder / name).mkdir(parents=True)
        files = []
        for place, scan in enumerate(scans, 1):
            whole = inventory.frames[scan.file] == 1 and not scan.crop and not scan.uid  # a UID must not repeat
            file = f"{name}/{place:03}_{PurePosixPath(scan.file).name}" + ("" if whole else f"_{scan.frame}.png")
            if whole:
                shutil.copyfile(inventory.folder / scan.file, folder / file)
            else:
                next(_pictures(inventory.folder, [scan]))[1].save(folder / file, compress_level=1)
            files.append((file, 1))
        written.append(files)
    rows = [(name, label or "", name) for name, _, label in cases]
    save_csv(folder / "labels.csv", [("file", "label", "patient"), *rows])
    _write_reading(folder, reading, path_pattern="{volume}/*")
    return written


def _case_folders(labelled: Sequence[tuple[Scan, str | None]], whole: set[str]) -> list[str | None]:
    """For each scan, the folder of its case, if that has several slices and is not just one of the `whole` files."""
    scans, folders = [scan for scan, _ in labelled], list[str | None]([None] * len(labelled))
    for number, rows in enumerate(members(case_numbers(scans)), 1):
        if len(files := {scans[i].file for i in rows}) > 1 or not files <= whole:
            for i in rows:
                folders[i] = f"{_class_folder(labelled[i][1])}/case-{number}"
    return folders


def write_site_folder(
    folder: Path, inventory: Inventory, labelled: Sequence[tuple[Scan, str | None]], reading: Reading
) -> list[tuple[str, int]]:
    """Put each scan in the folder of its label, and return its new file and frame. `labels.csv` has the last word.

    A file is copied if all of it belongs here as it is. Otherwise its scans become PNG files, so that no site is
    handed another's scans, or what a crop removed. A case has one row, for its file or for a folder of its own.
    """
    scans, by_file = [scan for scan, _ in labelled], defaultdict(list)
    for i, scan in enumerate(scans):
        by_file[scan.file].append(i)
    cases = case_numbers(scans)
    case_of = np.where(np.bincount(cases)[cases] > 1, cases, -1)
    whole = {
        file
        for file, own in by_file.items()
        if len(own) == inventory.frames[file] and not scans[own[0]].crop and len(set(case_of[own])) == 1
    }
    apart = _case_folders(labelled, whole)
    within = [own or _class_folder(label) for own, (_, label) in zip(apart, labelled, strict=True)]
    names = Counter(PurePosixPath(file).name.casefold() for file in by_file)
    copies: dict[int, tuple[str, int]] = {}
    for file, own in by_file.items():
        name = PurePosixPath(file).name
        name = name if names[name.casefold()] == 1 else file.replace("/", "_") if apart[own[0]] else file
        if file in whole:
            shutil.copyfile(inventory.folder / file, folder / (copy := _new(folder, within[own[0]], name)))
            copies |= {i: (copy, scans[i].frame) for i in own}
        else:
            numbers = {scans[i].frame: i for i in own}
            for frame, picture in _pictures(inventory.folder, [scans[i] for i in own]):
                copies[numbers[frame]] = (copy := _new(folder, within[numbers[frame]], f"{name}_{frame}.png")), 1
                picture.save(folder / copy, compress_level=1)
    rows: dict[tuple[str, int | str], tuple[str, str, str, int | str]] = {}
    for i, (scan, label) in enumerate(labelled):
        file, at = copies[i] if case_of[i] < 0 else (apart[i] or copies[i][0], "")
        rows.setdefault((file, at), (file, label or "", scan.patient or scan.volume or "", at))
    save_csv(folder / "labels.csv", [("file", "label", "patient", "frame"), *rows.values()])
    _write_reading(folder, reading)
    return [copies[i] for i in range(len(scans))]
