"""Writing some of an inventory's scans as a data folder of their own."""

import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from octfl.data.cases import case_numbers, members
from octfl.data.options import READING_FILE, Reading
from octfl.data.readers import loaded_frames
from octfl.data.records import Inventory, Scan
from octfl.experiments.split.looks import Look
from octfl.storage.files import save_csv, write_yaml
from octfl.storage.versions import Version

_INHERITED_OPTIONS = {"classes", "load_burned_in", "load_circle_scans", "load_secondary_captures"}

Looks = Mapping[str, Look]
"""The look that each scan is to get, by its pixel hash. It is empty if the scans stay as they are."""


def _pictures(folder: Path, scans: list[Scan], looks: Looks) -> Iterator[tuple[int, Image.Image]]:
    """Yield the frame number and the picture of some scans of one file, cropped, at 8 or 16 bits."""
    wanted = {scan.frame: scan.pixel_hash for scan in scans}
    frames = loaded_frames(folder, scans[0].file, scans[0].crop, min(wanted))
    for number, frame in zip(range(min(wanted), max(wanted) + 1), frames, strict=False):
        if number in wanted and looks:
            yield number, looks[wanted[number]].draw(frame.scaled(), wanted[number])
        elif number in wanted:
            pixels = frame.pixels if frame.white == 255 else np.rint(frame.scaled() * 65535).astype(np.uint16)
            yield number, Image.fromarray(pixels)


def _class_folder(label: str | None) -> str:
    return re.sub(r"[^\w +-]", "_", label or "unlabelled")


def _unused_path(folder: Path, within: str, name: str) -> str:
    """Find a path that no file has yet in the sub-folder `within`, and make its parent folder."""
    path = PurePosixPath(within, name)
    while (folder / path).exists():
        path = path.with_name(f"_{path.name}")
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    return str(path)


def _write_reading(folder: Path, reading: Reading, **more: str) -> None:
    options = reading.model_dump(mode="json", include=_INHERITED_OPTIONS, exclude_defaults=True) | more
    if options:
        write_yaml(folder / READING_FILE, options, Version.READING_OPTIONS)


def write_case_folder(
    folder: Path,
    inventory: Inventory,
    cases: Sequence[tuple[str, Sequence[Scan], str | None]],
    reading: Reading,
    looks: Looks,
) -> list[list[tuple[str, int]]]:
    """Write each case's slices into a folder of its name, and return their files and frames.

    `labels.csv` has a row for each case, as a patient of its own. A slice's name is its place, then its scan's.
    """
    written = []
    for name, scans, _ in cases:
        (folder / name).mkdir(parents=True)
        files = []
        for place, scan in enumerate(scans, 1):
            file = f"{name}/{place:03}_{PurePosixPath(scan.file).name}"
            unchanged = inventory.frames[scan.file] == 1 and not scan.crop and not looks
            if unchanged and not scan.uid:  # a UID must not repeat
                shutil.copyfile(inventory.folder / scan.file, folder / file)
            else:
                file += f"_{scan.frame}.png"
                _, picture = next(_pictures(inventory.folder, [scan], looks))
                picture.save(folder / file, compress_level=1)
            files.append((file, 1))
        written.append(files)
    rows = [(name, label or "", name) for name, _, label in cases]
    save_csv(folder / "labels.csv", [("file", "label", "patient"), *rows])
    _write_reading(folder, reading, path_pattern="{volume}/*")
    return written


def _whole_files(inventory: Inventory, scans: Sequence[Scan], by_file: dict[str, list[int]]) -> set[str]:
    """Find the files that can be copied: all their frames are in `scans`, uncropped, as one case or single scans."""
    cases = case_numbers(scans)
    case_of = np.where(np.bincount(cases)[cases] > 1, cases, -1)  # -1 for a single scan
    return {
        file
        for file, rows in by_file.items()
        if len(rows) == inventory.frames[file] and not scans[rows[0]].crop and len(set(case_of[rows])) == 1
    }


def _case_folders(labelled: Sequence[tuple[Scan, str | None]], whole_files: set[str]) -> dict[int, str]:
    """Name a folder for each case that is not just one whole file. Returns the folders by scan number."""
    scans = [scan for scan, _ in labelled]
    folders = {}
    for number, rows in enumerate(members(case_numbers(scans)), 1):
        files = {scans[i].file for i in rows}
        if len(files) > 1 or not files <= whole_files:
            for i in rows:
                _, label = labelled[i]
                folders[int(i)] = f"{_class_folder(label)}/case-{number}"
    return folders


def _write_labels(
    folder: Path,
    labelled: Sequence[tuple[Scan, str | None]],
    copies: Sequence[tuple[str, int]],
    case_folders: dict[int, str],
) -> None:
    """Write `labels.csv`, with a row for each single scan, and one row without a frame for each case."""
    cases = case_numbers([scan for scan, _ in labelled])
    in_a_case = np.bincount(cases)[cases] > 1
    rows: dict[tuple[str, int | str], tuple[str, str, str, int | str]] = {}
    for i, (scan, label) in enumerate(labelled):
        file, frame = copies[i]
        path = case_folders.get(i, file)
        frame_cell: int | str = "" if in_a_case[i] else frame
        rows.setdefault((path, frame_cell), (path, label or "", scan.patient or scan.volume or "", frame_cell))
    save_csv(folder / "labels.csv", [("file", "label", "patient", "frame"), *rows.values()])


def write_site_folder(
    folder: Path, inventory: Inventory, labelled: Sequence[tuple[Scan, str | None]], reading: Reading, looks: Looks
) -> list[tuple[str, int]]:
    """Put each scan in the folder of its label, list it in `labels.csv`, and return its new file and frame.

    A file is copied if all of it belongs here as it is. Otherwise its scans become PNG files, so that no site is
    handed another's scans, or what a crop removed.
    """
    scans = [scan for scan, _ in labelled]
    by_file = defaultdict(list)
    for i, scan in enumerate(scans):
        by_file[scan.file].append(i)
    whole_files = set() if looks else _whole_files(inventory, scans, by_file)
    case_folders = _case_folders(labelled, whole_files)
    sub_folders = [case_folders.get(i, _class_folder(label)) for i, (_, label) in enumerate(labelled)]
    name_counts = Counter(PurePosixPath(file).name.casefold() for file in by_file)

    copies = [("", 0)] * len(scans)
    for file, rows in by_file.items():
        name = PurePosixPath(file).name
        if name_counts[name.casefold()] > 1:  # the whole path tells them apart, but a case's folder must stay flat
            name = file.replace("/", "_") if rows[0] in case_folders else file
        if file in whole_files:
            copy = _unused_path(folder, sub_folders[rows[0]], name)
            shutil.copyfile(inventory.folder / file, folder / copy)
            for i in rows:
                copies[i] = copy, scans[i].frame
        else:
            row_of_frame = {scans[i].frame: i for i in rows}
            for frame, picture in _pictures(inventory.folder, [scans[i] for i in rows], looks):
                i = row_of_frame[frame]
                copy = _unused_path(folder, sub_folders[i], f"{name}_{frame}.png")
                picture.save(folder / copy, compress_level=1)
                copies[i] = copy, 1
    _write_labels(folder, labelled, copies, case_folders)
    _write_reading(folder, reading)
    return copies
