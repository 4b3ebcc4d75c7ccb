"""Reading and checking every data folder before a simulation, on all cores and where errors may show file names."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, some, suggest
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory, warn_of_problems
from octfl.data.records import Inventory
from octfl.federation.client.inventory import listing_classes, site_inventory, unknown_labels
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.config import SiteConfig
from octfl.federation.server.central_test import scans_to_score
from octfl.federation.server.opening import MethodType
from octfl.federation.settings import RunSettings


def _unlisted_rows(inventories: Mapping[str, Inventory], settings: RunSettings) -> Iterator[str]:
    """Name the first row of each label in a table that is not in the setting `classes`."""
    if not settings.classes:
        return
    for inventory in inventories.values():
        rows = {scan.label: scan.row for scan in reversed(inventory.scans) if scan.label and scan.row}
        for label in unknown_labels(sorted(rows), settings.classes, settings.mapping):
            advice = suggest(label, settings.classes)
            yield f"{inventory.table}, row {rows[label]}: '{label}' is not in 'classes'. {advice}"


def _agreed_classes(inventories: Mapping[str, Inventory], method: MethodType, settings: RunSettings) -> list[str]:
    """Return the run's classes. A refusal also names the rows of label tables, as the coordinator could not."""
    held = {name: list(inventory.class_counts()) for name, inventory in inventories.items()}
    try:
        return method.run_classes(settings, held)
    except InputError as error:
        raise InputError(" ".join([str(error), *_unlisted_rows(inventories, settings)])) from None


def _looks_like_a_site(folder: Path) -> bool:
    return any(path.is_dir() or path.stem == "labels" for path in folder.iterdir())


def _read_sites(sites: Mapping[str, SiteConfig], method: MethodType, settings: RunSettings) -> dict[str, Inventory]:
    try:
        inventories = {name: site_inventory(site, settings.preparation) for name, site in sites.items()}
        shortages = [lack_of_labels(site, inventories[name], settings.mapping) for name, site in sites.items()]
        if all(shortages) and not method.only_reads:
            raise InputError(f"No site has enough labelled scans. {shortages[0]}")
        return inventories
    except InputError as error:
        if any(_looks_like_a_site(site.data) for site in sites.values()):
            raise
        raise InputError(f"{error} If these folders are classes and not sites, run 'octfl data split' first.") from None


def _shared_patients(
    sites: Mapping[str, Inventory], test: Inventory, copied_files: set[str]
) -> Iterator[tuple[str, list[str]]]:
    """Find the test patients whose id, in any letter case, a site has too. Copies of scans are named apart."""
    tested = {scan.patient for scan in test.scans if scan.patient and scan.file not in copied_files}
    for name, inventory in sites.items():
        held = {scan.patient.casefold() for scan in inventory.scans if scan.patient}
        shared = sorted(patient for patient in tested if patient.casefold() in held)
        if shared:
            warning = (
                f"The test set and {name} share {counted(len(shared), 'patient id')}. If those are the same people, "
                "that flatters the scores"
            )
            yield warning, shared


def _test_overlap(sites: Mapping[str, Inventory], test: Inventory) -> Iterator[tuple[str, list[str]]]:
    """Find the test scans and patients that a site holds too. Yields each warning with its subjects."""
    trained_on = {scan.pixel_hash for inventory in sites.values() for scan in inventory.scans}
    leaked = [scan.file for scan in test.scans if scan.pixel_hash in trained_on]
    if leaked:
        yield f"{len(leaked)} test scans are also at a site, which flatters the scores", leaked
    yield from _shared_patients(sites, test, set(leaked))


def _shared_scans(sites: Mapping[str, Inventory]) -> Iterator[tuple[str, list[str]]]:
    """Find scans that are at two sites, which only a simulation can see. Yields each warning with its files."""
    pixels = {name: {scan.pixel_hash for scan in inventory.scans} for name, inventory in sites.items()}
    for one, other in combinations(sites, 2):
        copies = [scan.file for scan in sites[one].scans if scan.pixel_hash in pixels[other]]
        if copies:
            yield f"{len(copies)} scans of {one} are also at {other}, so each vouches for the other's labels", copies


def _warn(findings: Iterable[tuple[str, list[str]]]) -> list[str]:
    """Log each warning with its files or patients, and return it without them."""
    notes = []
    for warning, subjects in findings:
        log.warning("%s: %s", warning, some(subjects))
        notes.append(f"{warning}.")
    return notes


@dataclass(frozen=True)
class CheckedData:
    """A federation that can be used. Its notes name no file or patient.

    Attributes:
        sites: The sites' configurations, with their classes listed.
        shared_scans: Notes on scans that sites share.
        test_overlap: Notes on what the test set shares with the sites.
    """

    sites: dict[str, SiteConfig]
    inventories: dict[str, Inventory]
    shared_scans: list[str]
    test_overlap: list[str]


def check_data(
    sites: Mapping[str, SiteConfig], test_folder: Path | None, method: MethodType, settings: RunSettings
) -> CheckedData:
    """Check the sites' folders and the test set."""
    inventories = _read_sites(sites, method, settings)
    checked = {}
    for name, inventory in inventories.items():
        warn_of_problems(inventory)
        checked[name] = listing_classes(sites[name], inventory)
    classes = _agreed_classes(inventories, method, settings)
    test_overlap = []
    if test_folder:
        test = take_inventory(test_folder, Cache(user_cache()), preparation=settings.preparation)
        warn_of_problems(test)
        scans_to_score(test, classes, settings.mapping)
        test_overlap = _warn(_test_overlap(inventories, test))
    return CheckedData(checked, inventories, _warn(_shared_scans(inventories)), test_overlap)
