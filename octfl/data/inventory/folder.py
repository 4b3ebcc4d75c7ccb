"""Reading a data folder: every file ends as loaded, skipped or refused."""

from contextlib import suppress
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cache.decoding import decode_files
from octfl.data.cache.store import Cache
from octfl.data.inventory.collecting import collect_scans
from octfl.data.inventory.companions import report_companions
from octfl.data.inventory.omissions import report_omissions
from octfl.data.inventory.volumes import finish_volumes
from octfl.data.inventory.walk import walk
from octfl.data.labels.labelling import assign_labels
from octfl.data.labels.layouts import apply_conventions, apply_pattern
from octfl.data.labels.numbering import separate_issuers
from octfl.data.labels.patients import guess_patients
from octfl.data.labels.redcap import find_dictionary
from octfl.data.options import READING_FILE, Reading, reading_for
from octfl.data.readers.findings import FileKind, NotLoaded, refusing_on_failure
from octfl.data.readers.formats import Format, recognise
from octfl.data.readers.frame import DecodeOptions, matches
from octfl.data.readers.heyex_xml import listed_bscans
from octfl.data.records import Inventory, LeftOut, Preparation

_OCTDL_TABLE = "OCTDL_labels.csv"
_MAX_REFUSALS_LOGGED = 20
_TABLE_NAMES = {"labels.csv", "labels.tsv", "labels.xlsx", "labels.xls", "labels.ods", _OCTDL_TABLE.lower()}


def _with_its_pictures(file: Path) -> list[str]:
    """List the file's name, and if it is a Heidelberg XML, those of the pictures that it lists."""
    listed = []
    with suppress(NotLoaded), refusing_on_failure():  # decoding will say why
        if file.is_file() and recognise(file) is Format.HEYEX_XML:
            listed = listed_bscans(file)
    if not listed:
        return [file.name]
    names = {name.casefold() for name, _ in listed}
    pictures = [path.name for path in file.parent.iterdir() if path.name.casefold() in names]
    return [file.name, *sorted(pictures)]


def _list_files(data: Path) -> tuple[Inventory, list[str]]:
    """List a folder's files, or one file's. A DICOMDIR stands for the tree beside it."""
    if not data.exists():
        raise InputError(f"{data} is not a folder. Give the folder that holds the scans.")
    folder = data if data.is_dir() else data.parent
    if data.is_dir() or data.name.upper() == "DICOMDIR":
        files, left_out = walk(folder)
        return Inventory(folder, left_out=left_out), files
    return Inventory(folder), _with_its_pictures(data)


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
    if folder.absolute().name == "OCTDL":  # that data set has its table beside its folder
        beside = folder.absolute().with_name(_OCTDL_TABLE)
        return beside if beside.is_file() else None
    return None


def _describing_files(inventory: Inventory, reading: Reading) -> set[str]:
    """Name the files of the data folder that hold the reading options, the table and the data dictionary."""
    files = {READING_FILE}
    root = inventory.folder.resolve()
    for path in filter(None, (inventory.table, reading.dictionary)):
        resolved = path.parent.resolve() / path.name
        if resolved.is_relative_to(root):
            files.add(resolved.relative_to(root).as_posix())
    return files


def _decode_options(inventory: Inventory, files: list[str], reading: Reading) -> dict[str, DecodeOptions]:
    """Choose how to decode each file that may hold scans, and record the others in the inventory."""
    describing = _describing_files(inventory, reading)
    skipped_names = {name.replace("\\", "/").casefold() for name in reading.skip_files}
    skipped_patterns = [name for name in skipped_names if "*" in name or "?" in name]
    uncropped = DecodeOptions(burned_in=reading.load_burned_in, secondary_captures=reading.load_secondary_captures)
    cropped = uncropped._replace(crop=reading.crop)
    options_by_file = {}
    for file in files:
        if file in describing:
            inventory.described_by.append(file)
        elif file.casefold() in skipped_names or any(matches(file, pattern) for pattern in skipped_patterns):
            inventory.left_out.append(LeftOut(file, "its path fits 'skip_files'", kind=FileKind.EXCLUDED_BY_OPTION))
        elif reading.crop and reading.crop.of(file):
            options_by_file[file] = cropped
        else:
            options_by_file[file] = uncropped
    return options_by_file


def _relevance(item: LeftOut) -> tuple[bool, bool, bool]:
    """Rank a file by how well it explains an empty inventory: refusals, then archives, then what an option changes."""
    depends_on_option = item.kind in (FileKind.EXCLUDED_BY_OPTION, FileKind.SECONDARY_CAPTURE, FileKind.TABLE)
    return item.refused, item.kind is FileKind.ARCHIVE, depends_on_option


def _nothing_readable(data: Path, inventory: Inventory) -> InputError:
    example = max(inventory.left_out, key=_relevance, default=None)
    cause = f" ({example.file}: {example.reason})" if example else ""
    if data.is_dir():
        remedy = "Put image, DICOM or Heidelberg files in it, in one folder per class or with a labels.csv."
    else:
        remedy = "Give a scan, or a folder of scans."
    return InputError(f"{data} holds no readable scan{cause}. {remedy}")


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
    if reading.path_pattern:
        apply_pattern(inventory, reading.path_pattern)
    separate_issuers(inventory, metadata)
    apply_conventions(inventory)
    finish_volumes(inventory.scans, metadata)
    guesses = guess_patients(inventory.scans)
    inventory.options = reading.stored()
    if labelled:
        assign_labels(inventory, reading, guesses)
        if inventory.unsettled and not checking:
            doubts = " ".join(inventory.unsettled)
            raise InputError(f"{inventory.table}: {doubts} 'octfl data check --suggest' prints the options.")
    else:
        for scan in inventory.scans:
            scan.label = None
    report_companions(inventory)
    return inventory


def warn_of_problems(inventory: Inventory) -> None:
    """Name the refused files and the problems in the progress log."""
    refused = [item for item in inventory.left_out if item.refused]
    for item in refused[:_MAX_REFUSALS_LOGGED]:
        log.warning("Left out %s: %s.", inventory.folder / item.file, item.reason)
    if len(refused) > _MAX_REFUSALS_LOGGED:
        log.warning("Left out %d more files, which 'octfl data check' names.", len(refused) - _MAX_REFUSALS_LOGGED)
    for problem in inventory.problems:
        log.warning("%s: %s", inventory.folder, problem)
