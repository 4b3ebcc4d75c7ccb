"""Decoding each file once, on every core, into the cache."""

import hashlib
import json
import stat
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from octfl.data.cache import ArrayStore, Cache, Rows
from octfl.data.readers import read_frames
from octfl.data.readers.frame import Frame, Refused, Skipped
from octfl.data.records import Preparation, Scan
from octfl.files import usable_cores
from octfl.progress import in_batches

_FILES_PER_BATCH = 256


@dataclass
class Content:
    """What one file holds: its frames' pixel hashes, or the reason why it has none."""

    pixel_hashes: list[str] = field(default_factory=list)
    uid: str | None = None
    patient: str | None = None
    warning: str | None = None
    reason: str | None = None
    refused: bool = False


def _image_store(cache: Cache, preparation: Preparation) -> ArrayStore:
    """The prepared uint8 images, by pixel hash."""
    size = preparation.size
    return ArrayStore(cache, preparation.mode, (size, size), np.uint8)


def _oddity(frame: Frame) -> str | None:
    brightest = int(frame.pixels.max())
    if brightest == frame.pixels.min():
        return "have a frame of one single value"
    if brightest <= frame.white // 16:
        return "use only a sliver of their range, as 12-bit values in a 16-bit file do"
    return frame.warning


def _stamp(path: Path) -> str:
    """Changes whenever the file does."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError(0, "it is not a regular file")
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}:{path}"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _unreadable(error: OSError) -> Content:
    return Content(reason=f"{error.strerror}; check the file and its permissions", refused=True)


class _Decoder:
    def __init__(self, cache: Cache, preparation: Preparation | None) -> None:
        self.cache, self.preparation = cache, preparation
        self.store = _image_store(cache, preparation) if preparation else None
        self.pending: dict[str, np.ndarray] = {}

    def known(self, digests: dict[Path, str]) -> dict[Path, Content]:
        """The files whose content, and prepared images if any are wanted, the cache holds."""
        stored = self.cache.get("contents", digests.values())
        contents = {p: Content(**json.loads(stored[d])) for p, d in digests.items() if d in stored}
        hashes = (h for content in contents.values() for h in content.pixel_hashes)
        missing = self.store.missing(hashes) if self.store else set()
        return {path: content for path, content in contents.items() if missing.isdisjoint(content.pixel_hashes)}

    def decode(self, path: Path, prepare: Callable[[np.ndarray], np.ndarray] | None) -> Content:
        content, images = Content(), {}
        try:
            for frame in read_frames(path):
                content.pixel_hashes.append(frame.pixel_hash())
                content.uid, content.patient = frame.uid, frame.patient
                content.warning = content.warning or _oddity(frame)
                if prepare:
                    images[content.pixel_hashes[-1]] = prepare(frame.scaled())
        except (Skipped, Refused) as error:
            return Content(reason=str(error), refused=isinstance(error, Refused))
        if not content.pixel_hashes:
            return Content(reason="it holds only a thumbnail")
        self.pending.update(images)
        return content

    def batch(self, stamps: dict[Path, str], pool: ThreadPoolExecutor) -> dict[Path, Content]:
        """Read files that are new under their path. Copies of known files are recognised by their bytes."""
        contents, digests = {}, {}
        for path, future in [(path, pool.submit(_digest, path)) for path in stamps]:
            try:
                digests[path] = future.result()
            except OSError as error:
                contents[path] = _unreadable(error)
        contents |= self.known(digests)
        if new := [path for path in stamps if path not in contents]:
            prepare = None
            if self.preparation:
                from octfl.data.transforms import PrepareScan  # MONAI is slow to import

                prepare = PrepareScan(self.preparation)
            self.pending.clear()
            contents |= zip(new, pool.map(lambda path: self.decode(path, prepare), new), strict=True)
            if self.store:
                self.store.add({key: self.pending[key] for key in self.store.missing(self.pending)})
        # Failures are not remembered: they can depend on the file's name or on the decoders installed.
        loaded = [path for path in digests if contents[path].pixel_hashes]
        self.cache.put("contents", {digests[path]: json.dumps(vars(contents[path])) for path in loaded})
        self.cache.put("files", {stamps[path]: digests[path] for path in loaded})
        return contents


def decode_files(paths: list[Path], cache: Cache, preparation: Preparation | None) -> list[Content]:
    """What each file holds. With `preparation`, every scan is prepared into the cache too."""
    contents, stamps = {}, {}
    for path in paths:
        try:
            stamps[path] = ascii(_stamp(path))
        except OSError as error:
            contents[path] = _unreadable(error)
    decoder = _Decoder(cache, preparation)
    digests = cache.get("files", stamps.values())
    contents |= decoder.known({path: digests[stamp] for path, stamp in stamps.items() if stamp in digests})
    new = [path for path in paths if path not in contents]
    with ThreadPoolExecutor(usable_cores()) as pool, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL|pydicom")  # they can quote a patient's details
        for batch in in_batches(new, _FILES_PER_BATCH, "Reading files"):
            contents |= decoder.batch({path: stamps[path] for path in batch}, pool)
    return [contents[path] for path in paths]


def prepared_images(cache: Cache, preparation: Preparation, scans: Sequence[Scan]) -> Rows:
    """The images of scans that `decode_files` has prepared."""
    return _image_store(cache, preparation).rows([scan.pixel_hash for scan in scans])
