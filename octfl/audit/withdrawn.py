"""The patients who have withdrawn, as the log remembers them: by hashes under the site's key."""

import hmac
import json
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import dirname

from octfl.audit.entries import PATIENT_WITHDRAWN
from octfl.audit.identity import site_key
from octfl.audit.log import LOG_NAME, skim
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted
from octfl.data.cache.store import Cache
from octfl.data.pacs.mirror import withdraw_from_mirrors
from octfl.data.records import Inventory, Scan


@dataclass
class Withdrawn:
    """The withdrawals of one site.

    Attributes:
        key: The site's key.
        patients: The ids of each patient's scans, by the keyed hash of the patient's id.
        images: The keyed hashes of their pictures.
        any_case: The keyed hashes of the case-folded ids, for the withdrawals that hold in any letter case.
    """

    key: bytes = field(default=b"", repr=False)
    patients: dict[str, set[str]] = field(default_factory=dict)
    images: set[str] = field(default_factory=set)
    any_case: set[str] = field(default_factory=set)

    @property
    def scans(self) -> set[str]:
        """The ids of all withdrawn scans."""
        return set().union(*self.patients.values())

    def _hash(self, *source: str) -> str:
        return hmac.digest(self.key, json.dumps(source).encode(), "sha256").hex()[:32]

    def patient_hash(self, patient: str) -> str:
        """Compute the keyed hash of a patient's id."""
        return self._hash("patient", unicodedata.normalize("NFC", patient.strip()))

    def any_case_hash(self, patient: str) -> str:
        """Compute a keyed hash that is the same for a patient's id in every letter case."""
        return self._hash("any case", unicodedata.normalize("NFC", patient.strip().casefold()))

    def includes(self, patient: str) -> bool:
        """Tell whether the patient of this id has withdrawn."""
        return self.patient_hash(patient) in self.patients or self.any_case_hash(patient) in self.any_case

    def image_hash(self, pixel_hash: str) -> str:
        """Compute the keyed hash of a picture, from as much of its pixel hash as the index of scans holds."""
        return self._hash("image", pixel_hash[:16])

    def covers(self, scan: Scan) -> bool:
        """Tell whether the scan is a withdrawn patient's: by its pixels, its patient ids or, lacking one, its path."""
        if not self.patients:
            return False
        if self.image_hash(scan.pixel_hash) in self.images:
            return True
        return any(map(self.includes, (scan.patient or scan.file, *scan.other_ids)))

    def leave_out(self, inventory: Inventory, cache: Cache) -> Inventory:
        """Leave withdrawn scans out of an inventory, and erase them from the cache and from any mirror of a PACS."""
        withdrawn = [scan for scan in (*inventory.scans, *inventory.excluded) if self.covers(scan)]
        if not withdrawn:
            return inventory
        kept = [scan for scan in inventory.scans if not self.covers(scan)]
        files = {scan.file for scan in withdrawn}
        other_files = {scan.file for scan in kept}
        patients = {scan.patient for scan in withdrawn if scan.patient} - {scan.patient for scan in kept}
        erase_cached(
            cache,
            inventory.folder,
            {scan.pixel_hash for scan in withdrawn},
            files=files,
            patients=patients,
            other_files=other_files,
            spared=(scan.pixel_hash for scan in kept),
        )
        try:  # a mirror that was set up after the withdrawal has not heard of it
            withdraw_from_mirrors(inventory.folder, patients, files, other_files)
        except OSError as error:
            log.warning("The mirror keeps files of withdrawn patients (%s). Repeat the withdrawal.", error.strerror)
        if not kept:
            raise InputError(f"Every scan in {inventory.folder} is of a patient who has withdrawn. Add other scans.")
        return replace(
            inventory,
            scans=kept,
            notes=[*inventory.notes, f"Left out {counted(len(withdrawn), 'scan')} of patients who have withdrawn."],
            scans_of_rows=_rows_without(inventory, withdrawn),
        )


def _rows_without(inventory: Inventory, withdrawn: list[Scan]) -> dict[tuple[int, str | None], list[list[Scan]]]:
    """Take scans out of the groups that the table's rows cover, and return the rows that still cover any.

    Repeated rows share their groups, so each group is changed in place, once.
    """
    frames = {(scan.file, scan.frame) for scan in withdrawn}
    groups_by_identity = {id(group): group for groups in inventory.scans_of_rows.values() for group in groups}
    for group in groups_by_identity.values():
        group[:] = [scan for scan in group if (scan.file, scan.frame) not in frames]
    return {row: groups for row, groups in inventory.scans_of_rows.items() if any(groups)}


def erase_cached(
    cache: Cache,
    data: Path,
    pixel_hashes: Collection[str],
    *,
    files: Collection[str],
    patients: Iterable[str | None],
    other_files: Iterable[str],
    spared: Iterable[str] = (),
) -> None:
    """Erase some patients' scans from a cache, with their files that gave no scan, such as localizers and XML lists.

    A file is taken for theirs if it names one of them, or lies in a folder that holds only their scans.

    Args:
        pixel_hashes: Those of their scans.
        files: The files of their scans, relative to the `data` folder.
        patients: Their ids.
        other_files: The files of all other scans.
        spared: The pixel hashes that a job is about to use.
    """
    root = data.resolve()
    paths = {root / file for file in files} | cache.files_naming(filter(None, patients), root)
    for folder in set(map(dirname, files)) - set(map(dirname, other_files)):
        paths.update((root / folder).glob("*"))
    cache.erase(pixel_hashes, paths, spared)


def read_withdrawn(state: Path) -> Withdrawn:
    """Read every withdrawal. It only skims the log, which a site verifies before any run."""
    entries = skim(state, PATIENT_WITHDRAWN) if (state / LOG_NAME).exists() else ()
    found = Withdrawn()
    any_case = {}  # a patient's latest entry decides
    for entry in entries:
        if entry["action"] == PATIENT_WITHDRAWN:
            detail = entry["detail"]
            found.key = found.key or site_key(state)
            found.patients.setdefault(detail["patient"], set()).update(detail["scans"])
            found.images.update(detail["images"])
            any_case[detail["patient"]] = detail.get("any_case")
    found.any_case = set(filter(None, any_case.values()))
    return found
