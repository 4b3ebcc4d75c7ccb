"""Reading a data folder: every file ends as loaded, skipped or refused."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from octfl.data.cache import Cache
from octfl.data.decoding import Content, decode_files
from octfl.data.labelling import assign_labels
from octfl.data.records import Inventory, LeftOut, Preparation, Scan
from octfl.data.walk import walk
from octfl.errors import InputError
from octfl.progress import log
from octfl.text import some

_TABLE_NAMES = ("labels.csv", "labels.xlsx")


def _add_scans(inventory: Inventory, contents: Mapping[str, Content]) -> None:
    copies = defaultdict(list)
    for file, content in contents.items():
        if content.uid:
            copies[content.uid].append(file)
    warned = defaultdict(list)
    for file, content in contents.items():
        same_uid = copies[content.uid] if content.uid else [file]
        if content.reason:
            inventory.left_out.append(LeftOut(file, content.reason, content.refused))
        elif any(contents[other].pixel_hashes != content.pixel_hashes for other in same_uid):
            reason = f"{some(same_uid)} share one DICOM UID but differ in their pixels; export them again"
            inventory.left_out.append(LeftOut(file, reason, refused=True))
        elif file != same_uid[0]:
            inventory.left_out.append(LeftOut(file, f"a copy of {same_uid[0]}, with the same DICOM UID"))
        else:
            volume = file if len(content.pixel_hashes) > 1 else None
            inventory.scans += [
                Scan(file, frame, pixel_hash, content.uid, content.patient, volume=volume)
                for frame, pixel_hash in enumerate(content.pixel_hashes, 1)
            ]
            if content.warning:
                warned[content.warning].append(file)
    inventory.problems += [f"{len(f)} files {what}: {some(f)}. Look at them." for what, f in warned.items()]


def take_inventory(
    folder: Path,
    cache: Cache,
    *,
    preparation: Preparation | None = None,
    table: Path | None = None,
    spellings: Mapping[str, str] | None = None,
    labelled: bool = True,
) -> Inventory:
    """Find, decode and label the scans of a data folder. Nothing in it is written.

    Args:
        folder: Class folders, or any tree with a label table. Or one file, and then `Inventory.folder` is its folder.
        cache: Remembers decoded files, so that only new and changed ones are read.
        preparation: If given, the scans are also prepared into the cache, in the same pass.
        table: The label table. By default `labels.csv` or `labels.xlsx` in the folder, if there is one.
        spellings: The site's class names, mapped to the study's.
        labelled: Without it, no table is read, no scan gets a label, and nothing is said about labels or patients.
    """
    if not folder.exists():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the scans.")
    files, left_out = walk(folder) if folder.is_dir() else ([folder.name], [])
    folder = folder if folder.is_dir() else folder.parent
    tables = [file for file in files if file.lower() in _TABLE_NAMES]
    if table is None and len(tables) > 1:
        raise InputError(f"{folder} holds both {tables[0]} and {tables[1]}. Keep only the right one there.")
    inventory = Inventory(folder, table or (folder / tables[0] if tables else None), left_out=left_out)
    files = [file for file in files if file not in tables]
    root = folder.resolve()
    contents = decode_files([root / file for file in files], cache, preparation)
    _add_scans(inventory, dict(zip(files, contents, strict=True)))
    if not inventory.scans:
        examples = sorted(inventory.left_out, key=lambda item: not item.refused)
        why = f" ({examples[0].file}: {examples[0].reason})" if examples else ""
        raise InputError(
            f"{folder} holds no readable scan{why}. Put PNG, JPEG, TIFF or DICOM files in it, in one folder "
            "per class or with a labels.csv."
        )
    if labelled:
        assign_labels(inventory, spellings or {})
    return inventory


def warn_of_problems(inventory: Inventory) -> None:
    """Name the refused files and the problems in the progress log."""
    for item in inventory.left_out:
        if item.refused:
            log.warning("Left out %s: %s.", inventory.folder / item.file, item.reason)
    for problem in inventory.problems:
        log.warning("%s: %s", inventory.folder, problem)
