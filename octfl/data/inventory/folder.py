"""Reading a data folder: every file ends as loaded, skipped or refused."""

from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, some
from octfl.data.cache.decoding import decode_files
from octfl.data.cache.store import Cache
from octfl.data.inventory.collecting import collect_scans
from octfl.data.inventory.omissions import report_omissions
from octfl.data.inventory.volumes import finish_volumes
from octfl.data.inventory.walk import walk
from octfl.data.labels.labelling import assign_labels
from octfl.data.labels.layouts import apply_conventions, apply_pattern
from octfl.data.labels.patients import guess_patients
from octfl.data.labels.redcap import find_dictionary
from octfl.data.options import READING_FILE, Reading, reading_for
from octfl.data.readers import refusing_on_failure
from octfl.data.readers.formats import ARCHIVE, Format, recognise
from octfl.data.readers.frame import DecodeOptions, Refused, Skipped, matches
from octfl.data.readers.heyex_xml import listed_bscans
from octfl.data.records import Inventory, LeftOut, Preparation

_OCTDL_TABLE = "OCTDL_labels.csv"
_SUGGEST = "'octfl data check --suggest' prints the options."
_TABLE_NAMES = {"labels.csv", "labels.tsv", "labels.xlsx", "labels.xls", "labels.ods", _OCTDL_TABLE.lower()}


def _with_its_pictures(file: Path) -> list[str]:
    """List the file's name, and if it is a Heidelberg XML, those of the pictures that it lists."""
    try:
        with refusing_on_failure():
            listed = listed_bscans(file) if file.is_file() and recognise(file) is Format.HEYEX_XML else []
    except (Skipped, Refused):  # decoding will say why
        listed = []
    names = {name.casefold() for name, _ in listed}
    return [file.name, *sorted(p.name for p in (file.parent.iterdir() if names else ()) if p.name.casefold() in names)]


def _list_files(data: Path) -> tuple[Inventory, list[str]]:
    """List a folder's files, or one file's. A DICOMDIR stands for the tree beside it."""
    if not data.exists():
        raise InputError(f"{data} is not a folder. Give the folder that holds the scans.")
    folder = data if data.is_dir() else data.parent
    whole = data.is_dir() or data.name.upper() == "DICOMDIR"
    files, left_out = walk(folder) if whole else (_with_its_pictures(data), [])
    return Inventory(folder, left_out=left_out), files


def has_table(data: Path) -> bool:
    """Tell whether `data` is a folder with a label table of the usual name."""
    return data.is_dir() and any(path.name.lower() in _TABLE_NAMES for path in data.iterdir())


def _find_table(folder: Path, files: list[str], reading: Reading) -> Path | None:
    if reading.labels:
        return reading.labels
    tables = [file for file in files if file.lower() in _TABLE_NAMES]
    if len(tables) > 1:
        raise InputError(f"{folder} holds both {tables[0]} and {tables[1]}. Keep one there, or name it with --labels.")
    if tables:
        return folder / tables[0]
    beside = folder.absolute().with_name(_OCTDL_TABLE) if folder.absolute().name == "OCTDL" else None
    return beside if beside and beside.is_file() else None


def _decode_options(inventory: Inventory, files: list[str], reading: Reading) -> dict[str, DecodeOptions]:
    """Choose how to decode each file that may hold scans, and record the others in the inventory."""
    describing = {READING_FILE}
    for path in filter(None, (inventory.table, reading.dictionary)):
        table, root = path.parent.resolve() / path.name, inventory.folder.resolve()
        describing |= {table.relative_to(root).as_posix()} if table.is_relative_to(root) else set()
    plain = DecodeOptions(None, reading.load_burned_in, reading.load_secondary_captures)
    cropped = plain._replace(crop=reading.crop)
    options_by_file, names = {}, {name.replace("\\", "/").casefold() for name in reading.skip_files}
    patterns = [name for name in names if "*" in name or "?" in name]
    for file in files:
        if file in describing:
            inventory.described_by.append(file)
        elif names and (file.casefold() in names or any(matches(file, pattern) for pattern in patterns)):
            inventory.left_out.append(LeftOut(file, "its path fits 'skip_files'"))
        else:
            options_by_file[file] = cropped if reading.crop and reading.crop.of(file) else plain
    return options_by_file


def _nothing_readable(data: Path, inventory: Inventory) -> InputError:
    examples = sorted(
        inventory.left_out, key=lambda item: (not item.refused, item.reason != ARCHIVE, "'" not in item.reason)
    )
    why = f" ({examples[0].file}: {examples[0].reason})" if examples else ""
    if not data.is_dir():
        return InputError(f"{data} holds no readable scan{why}. Give a scan, or a folder of scans.")
    return InputError(
        f"{data} holds no readable scan{why}. Put image, DICOM or Heidelberg files in it, in one folder "
        "per class or with a labels.csv."
    )


def take_inventory(
    folder: Path,
    cache: Cache,
    *,
    preparation: Preparation | None = None,
    reading: Reading | None = None,
    labelled: bool = True,
    checking: bool = False,
) -> Inventory:
    """Find, decode and label the scans of a data folder. Nothing in it is written.

    Args:
        folder: Class folders, or any tree with a label table. Or one file, and then `Inventory.folder` is its folder.
        cache: Remembers decoded files, so that only new and changed ones are read.
        preparation: If given, the scans are also prepared into the cache, in the same pass.
        reading: The site's options, which outrank those in the folder's own `reading.yaml`.
        labelled: Without it, no table is read, no scan gets a label, and nothing is said about labels or patients.
        checking: With it, a column that may narrow the table's rows is a problem. Otherwise it is an error.
    """
    inventory, files = _list_files(folder)
    reading = reading_for(inventory.folder, reading)
    inventory.crop = reading.crop
    if labelled:
        inventory.table = _find_table(inventory.folder, files, reading)
        if inventory.table and not reading.dictionary:
            reading = reading.model_copy(update={"dictionary": find_dictionary(inventory.table.absolute())})
    else:
        files = [file for file in files if file.lower() not in _TABLE_NAMES]
    contents = decode_files(inventory.folder, _decode_options(inventory, files, reading), cache, preparation)
    metadata = collect_scans(inventory, contents, reading)
    if not inventory.scans:
        raise _nothing_readable(folder, inventory)
    report_omissions(inventory, labelled=labelled)
    if reading.path_pattern and (unfit := apply_pattern(inventory.scans, reading.path_pattern)):
        inventory.problems.append(
            f"'path_pattern' does not fit {counted(len(unfit), 'file')}: {some(unfit)}. It must match the whole path."
        )
    apply_conventions(inventory)
    finish_volumes(inventory.scans, metadata)
    guesses = guess_patients(inventory.scans)
    inventory.options = reading.stored()
    if labelled:
        assign_labels(inventory, reading, guesses)
        if inventory.unsettled and not checking:
            raise InputError(f"{inventory.table}: {' '.join(inventory.unsettled)} {_SUGGEST}")
    else:
        for scan in inventory.scans:
            scan.label = None
    return inventory


def warn_of_problems(inventory: Inventory) -> None:
    """Name the refused files and the problems in the progress log."""
    refused = [item for item in inventory.left_out if item.refused]
    for item in refused[:20]:
        log.warning("Left out %s: %s.", inventory.folder / item.file, item.reason)
    if refused[20:]:
        log.warning("Left out %d more files, which 'octfl data check' names.", len(refused) - 20)
    for problem in inventory.problems:
        log.warning("%s: %s", inventory.folder, problem)
