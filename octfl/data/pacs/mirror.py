"""The folder that `octfl data fetch` fills, and what a withdrawal erases from it.

A file lies at `patientNUMBER/DATE_NUMBER.dcm`. Each number is a keyed hash, so no id from the PACS is part of a path.
The files are the only record of what has been fetched.
"""

import hmac
import json
import os
import secrets
import shutil
import threading
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from octfl.data.readers.identifiers import patient_id
from octfl.storage.files import read_mapping, sync_folder, write_json
from octfl.storage.versions import Version

OWN_FOLDER = ".octfl-mirror"
_KEY_FILE = "mirror.json"
_INCOMING = "incoming"
_DIGITS = 24
_PATIENT_FOLDERS = "patient" + "[0-9]" * _DIGITS


class Place(NamedTuple):
    """Where a DICOM instance lies in a mirror: its patient's folder, its study's date, and its own number."""

    folder: str
    day: date | None
    number: str

    @classmethod
    def of_file(cls, path: Path) -> "Place":
        """Read the place from a mirrored file's path."""
        day, _, number = path.stem.rpartition("_")
        with suppress(ValueError):
            return cls(path.parent.name, date.fromisoformat(day), number)
        return cls(path.parent.name, None, number)

    @property
    def file(self) -> str:
        """The path from the top of the mirror."""
        return f"{self.folder}/{self.day or 'undated'}_{self.number}.dcm"


def is_mirror(folder: Path) -> bool:
    """Tell whether `octfl data fetch` has set up this folder."""
    return (folder / OWN_FOLDER / _KEY_FILE).is_file()


class Mirror:
    """A mirror's files, and its bars: an empty file for each patient and instance that must not be fetched again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._bars = folder / OWN_FOLDER / "withdrawn"
        self._lock = FileLock(folder / OWN_FOLDER / "files.lock")  # a withdrawal can come during a fetch
        self._thread_lock = threading.Lock()  # threads would otherwise poll for the file's lock
        self._key = bytes.fromhex(read_mapping(folder / OWN_FOLDER / _KEY_FILE, Version.MIRROR)["key"])

    @classmethod
    def set_up(cls, folder: Path) -> "Mirror":
        """Open a mirror for a fetch: create it if need be, make it private, and clear up after a killed fetch."""
        (folder / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)
        (folder / OWN_FOLDER).chmod(0o700)
        if not is_mirror(folder):
            write_json(folder / OWN_FOLDER / _KEY_FILE, {"key": secrets.token_hex(32)}, Version.MIRROR, mode=0o600)
        incoming = folder / OWN_FOLDER / _INCOMING
        incoming.mkdir(mode=0o700, exist_ok=True)
        for unfinished in incoming.iterdir():
            unfinished.unlink()
        return cls(folder)

    def _number(self, kind: str, identifier: str) -> str:
        source = json.dumps([kind, unicodedata.normalize("NFC", identifier.strip())])
        digest = hmac.digest(self._key, source.encode(), "sha256")
        return str(int.from_bytes(digest) % 10**_DIGITS).zfill(_DIGITS)

    def patient_folder(self, patient: str) -> str:
        """Name the folder of the patient with this id."""
        return "patient" + self._number("patient", patient)

    def place(self, patient: str, study: str, day: date | None, instance: str) -> Place:
        """Choose an instance's place. A study without a patient id has a folder to itself."""
        folder = self.patient_folder(patient) if patient_id(patient) else "patient" + self._number("study", study)
        return Place(folder, day, self._number("instance", instance))

    def places(self) -> dict[str, Place]:
        """List the places that hold a file, by their numbers."""
        paths = self.folder.glob(f"{_PATIENT_FOLDERS}/*_{'[0-9]' * _DIGITS}.dcm")
        return {place.number: place for place in map(Place.of_file, paths)}

    def is_barred(self, place: Place) -> bool:
        """Tell whether the instance or its patient has been withdrawn."""
        return (self._bars / place.folder).exists() or (self._bars / place.number).exists()

    def store(self, place: Place, content: bytes, patients: Iterable[str], replaced: Place | None) -> bool:
        """Write a file, all at once, unless it is barred. Return whether it was written.

        Args:
            patients: The ids by which the file itself names its patient.
            replaced: Where the instance lay before the PACS gave it another patient or date.
        """
        staged = self.folder / OWN_FOLDER / _INCOMING / f"{place.folder}_{place.number}"
        try:
            with open(staged, "wb", opener=partial(os.open, mode=0o600)) as file:  # outside the lock: syncing is slow
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            with self._thread_lock, self._lock:
                if any((self._bars / self.patient_folder(patient)).exists() for patient in patients):
                    self._bar([place.number])
                if replaced:
                    (self.folder / replaced.file).unlink(missing_ok=True)
                if self.is_barred(place):
                    return False
                (self.folder / place.folder).mkdir(mode=0o700, exist_ok=True)
                staged.replace(self.folder / place.file)  # if a power cut undoes this, the file is fetched again
                return True
        finally:
            staged.unlink(missing_ok=True)

    def _bar(self, names: Iterable[str]) -> None:
        self._bars.mkdir(mode=0o700, exist_ok=True)
        for name in names:
            (self._bars / name).touch(mode=0o600)
        sync_folder(self._bars)

    def withdraw(self, patients: Iterable[str], files: Collection[Path], other_files: Collection[Path]) -> int:
        """Erase and bar some patients, and return how many files that erased.

        Args:
            patients: Their ids, which may be a label table's and unknown to the PACS.
            files: The files of their scans. A folder that has none of `other_files` is taken for theirs as a whole.
        """
        theirs = {file for file in files if file.parent.parent == self.folder and file.parent.match(_PATIENT_FOLDERS)}
        shared = {file.parent.name for file in other_files}
        folders = ({file.parent.name for file in theirs} - shared) | set(map(self.patient_folder, patients))
        with self._lock:
            erased = set(filter(Path.exists, theirs))
            erased.update(file for name in folders for file in (self.folder / name).glob("*.dcm"))
            self._bar([*folders, *(Place.of_file(file).number for file in erased)])
            for file in erased:
                file.unlink()
            for name in folders:
                if (self.folder / name).exists():
                    shutil.rmtree(self.folder / name)
                for unfinished in (self.folder / OWN_FOLDER / _INCOMING).glob(f"{name}_*"):
                    unfinished.unlink(missing_ok=True)
        return len(erased)


def withdraw_from_mirrors(data: Path, patients: Collection[str], files: Iterable[str], others: Iterable[str]) -> int:
    """Erase and bar some patients in each mirror that a data folder is, holds or links to. Count the files erased.

    Args:
        files: The files of their scans, from the data folder.
        others: The files of all other scans.
    """
    root = data.resolve()
    others = set(others)
    theirs = {(root / file).resolve() for file in set(files) - others}  # another's volume can share a blank frame
    other_folders = {file.rpartition("/")[0]: file for file in others}  # one file stands for its folder
    other_files = {(root / file).resolve() for file in other_folders.values()}
    candidates = {root, *(file.parent.parent for file in theirs | other_files)}
    mirrors = [Mirror(folder) for folder in candidates if is_mirror(folder)]
    return sum(mirror.withdraw(patients, theirs, other_files) for mirror in mirrors)
