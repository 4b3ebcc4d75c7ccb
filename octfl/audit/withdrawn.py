"""The patients who have withdrawn, as the log remembers them: by hashes under the site's key."""

import hmac
import json
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from octfl.audit.entries import PATIENT_WITHDRAWN
from octfl.audit.identity import site_key
from octfl.audit.log import LOG_NAME, skim
from octfl.common.errors import InputError
from octfl.common.text import counted
from octfl.data.cache.store import Cache
from octfl.data.records import Inventory, Scan


@dataclass
class Withdrawn:
    """The keyed hashes of withdrawn patients' ids, each with the ids of their scans, and of their pictures."""

    key: bytes = field(default=b"", repr=False)
    patients: dict[str, set[str]] = field(default_factory=dict)
    images: set[str] = field(default_factory=set)

    @property
    def scans(self) -> set[str]:
        """The ids of all their scans."""
        return set().union(*self.patients.values())

    def _hash(self, *source: str) -> str:
        return hmac.digest(self.key, json.dumps(source).encode(), "sha256").hex()[:32]

    def patient_hash(self, patient: str) -> str:
        """Compute the keyed hash of a patient's id."""
        return self._hash("patient", unicodedata.normalize("NFC", patient.strip()))

    def image_hash(self, pixel_hash: str) -> str:
        """Compute the keyed hash of a picture, from as much of its pixel hash as the index of scans holds."""
        return self._hash("image", pixel_hash[:16])

    def covers(self, scan: Scan) -> bool:
        """Tell whether the scan has a withdrawn id or, lacking one, path; or under any name one of their pictures."""
        return bool(self.patients) and (
            self.image_hash(scan.pixel_hash) in self.images
            or self.patient_hash(scan.patient or scan.file) in self.patients
        )

    def leave_out(self, inventory: Inventory, cache: Cache) -> Inventory:
        """Leave their scans out of an inventory, and erase what reading their files has put into the cache."""
        gone = [scan for scan in inventory.scans if self.covers(scan)]
        if not gone:
            return inventory
        kept = [scan for scan in inventory.scans if not self.covers(scan)]
        erase_cached(
            cache,
            inventory.folder,
            {scan.pixel_hash for scan in gone},
            files={scan.file for scan in gone},
            patients={scan.patient for scan in gone} - {scan.patient for scan in kept},
            others=(scan.file for scan in kept),
            spared=(scan.pixel_hash for scan in kept),
        )
        if not kept:
            raise InputError(f"Every scan in {inventory.folder} is of a patient who has withdrawn. Add other scans.")
        erased = set(map(id, gone))
        for group in {id(group): group for groups in inventory.scans_of_rows.values() for group in groups}.values():
            group[:] = [scan for scan in group if id(scan) not in erased]
        return replace(
            inventory,
            scans=kept,
            notes=[*inventory.notes, f"Left out {counted(len(gone), 'scan')} of patients who have withdrawn."],
            scans_of_rows={row: groups for row, groups in inventory.scans_of_rows.items() if any(groups)},
        )


def erase_cached(
    cache: Cache,
    data: Path,
    images: Collection[str],
    *,
    files: Collection[str],
    patients: Iterable[str | None],
    others: Iterable[str],
    spared: Iterable[str] = (),
) -> None:
    """Erase some patients' scans from a cache, with their files that gave no scan, such as localizers and XML lists.

    Those are the files that name them, and the files in any folder that holds no other patient's scans.

    Args:
        files: Those of their scans, from the `data` folder.
        others: The files of all other scans.
        spared: The pixel hashes that a job is about to use.
    """
    root, paths = data.resolve(), {data.resolve() / file for file in files}
    for folder in {file.rpartition("/")[0] for file in files} - {file.rpartition("/")[0] for file in others}:
        paths.update((root / folder).glob("*"))
    cache.erase(images, paths | cache.files_naming(filter(None, patients), root), spared)


def read_withdrawn(state: Path) -> Withdrawn:
    """Read every withdrawal. It only skims the log, which a site verifies before any run."""
    entries = skim(state, PATIENT_WITHDRAWN) if (state / LOG_NAME).exists() else ()
    found = Withdrawn()
    for detail in (entry["detail"] for entry in entries if entry["action"] == PATIENT_WITHDRAWN):
        found.key = found.key or site_key(state)
        found.patients.setdefault(detail["patient"], set()).update(detail["scans"])
        found.images.update(detail["images"])
    return found
