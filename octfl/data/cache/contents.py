"""Reading a batch of files into the cache. It runs in the decoding processes, so it must not import PyTorch."""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from octfl.data.cache.index import FileKey, FileRecord
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.readers import appearance, read_frames
from octfl.data.readers.findings import FileKind, Flaw, NotLoaded, Refused, refusing_on_failure
from octfl.data.readers.formats import Format, recognise
from octfl.data.readers.frame import DecodeOptions, Frame, Metadata
from octfl.data.readers.heyex_xml import listed_bscans
from octfl.data.records import ImageKey, Preparation

K = TypeVar("K", bound=Hashable)

_CONTENT_VERSION = 5  # raise it whenever a file's `Content` changes; prepared images and features then stay in use
_MAX_PENDING_BYTES = 32 * 2**20
_NO_METADATA = Metadata()


@dataclass(slots=True)
class Content:
    """What one file holds: frames, or a list of pictures, or neither.

    Attributes:
        pixel_hashes: One for each frame.
        runs: The frames' metadata, run-length encoded as (count, metadata).
        listed: The name and metadata of each picture that a Heidelberg XML file lists.
        flawed_frames: The frames, from 1, that are blank, dim, or otherwise unlike an upright B-scan.
        reason: Why the file gives no scan. `refused` and `kind` are then as in `LeftOut`.
    """

    pixel_hashes: list[str] = field(default_factory=list)
    runs: list[tuple[int, Metadata]] = field(default_factory=list)
    listed: list[tuple[str, Metadata]] = field(default_factory=list)
    flaws: list[Flaw] = field(default_factory=list)
    flawed_frames: list[int] = field(default_factory=list)
    reason: str | None = None
    refused: bool = False
    kind: FileKind | None = None

    @classmethod
    def not_loaded(cls, error: NotLoaded) -> "Content":
        """Describe a file that was skipped or refused."""
        return cls(reason=str(error), refused=isinstance(error, Refused), kind=error.kind)

    @property
    def first_metadata(self) -> Metadata:
        """The metadata of the first frame, which is empty if there is none."""
        return self.runs[0][1] if self.runs else _NO_METADATA

    @property
    def is_picture(self) -> bool:
        """Whether the file is one picture without metadata, such as a PNG."""
        return self.runs == [(1, _NO_METADATA)]

    def add_frame(self, pixel_hash: str, metadata: Metadata) -> None:
        """Append a frame."""
        self.pixel_hashes.append(pixel_hash)
        count = 1
        if self.runs and self.runs[-1][1] == metadata:
            count += self.runs.pop()[0]
        self.runs.append((count, metadata))

    def frames(self) -> Iterator[tuple[str, Metadata]]:
        """Yield each frame's pixel hash and metadata."""
        expanded = (metadata for count, metadata in self.runs for _ in range(count))
        return zip(self.pixel_hashes, expanded, strict=True)

    def patients(self) -> list[str]:
        """List the patient ids that the file names."""
        return sorted({metadata.patient for _, metadata in [*self.runs, *self.listed] if metadata.patient})

    def dumps(self) -> str:
        """Encode the content as JSON."""
        flaws = [flaw.name for flaw in self.flaws]
        return json.dumps(
            [self.pixel_hashes, self.runs, self.listed, flaws, self.flawed_frames, self.reason, self.refused, self.kind]
        )

    @classmethod
    def loads(cls, text: str) -> "Content":
        """Decode what `dumps` wrote."""
        pixel_hashes, runs, listed, flaws, flawed_frames, reason, refused, kind = json.loads(text)
        return cls(
            pixel_hashes,
            [(count, Metadata(*fields)) for count, fields in runs],
            [(name, Metadata(*fields)) for name, fields in listed],
            [Flaw[name] for name in flaws],
            flawed_frames,
            reason,
            refused,
            FileKind(kind) if kind else None,
        )


@cache
def _options_key(options: DecodeOptions) -> str:
    return f"{_CONTENT_VERSION} {tuple(options)!a}"


class Task(NamedTuple):
    """One file to read. Several processes can prepare a large one, each taking `part` of `parts`."""

    path: str
    size: int
    stamp: str
    options: DecodeOptions
    part: int = 0
    parts: int = 1

    @property
    def key(self) -> FileKey:
        """The key of the file's record in the cache."""
        return FileKey(self.path, self.stamp, _options_key(self.options))


def image_store(cache: Cache, preparation: Preparation) -> ArrayStore:
    """Open the store of prepared uint8 images, by `Preparation.key`."""
    return ArrayStore(cache, preparation.mode, preparation.shape, np.uint8)


def ready_contents(stored: Mapping[K, str], cache: Cache, preparation: Preparation | None) -> dict[K, Content]:
    """Decode the stored contents whose prepared images, if any are wanted, are all in the cache."""
    contents = {key: Content.loads(text) for key, text in stored.items()}
    if preparation is None:
        return contents
    images = {
        key: [preparation.key(pixel_hash, metadata.depth) for pixel_hash, metadata in content.frames()]
        for key, content in contents.items()
    }
    missing = image_store(cache, preparation).missing(image for wanted in images.values() for image in wanted)
    return {key: content for key, content in contents.items() if missing.isdisjoint(images[key])}


class _FlawTally:
    """Judges a file by its frames, one at a time."""

    def __init__(self) -> None:
        self._flaws: set[Flaw] = set()
        self._appearances: Counter[Flaw | None] = Counter()

    def add(self, frame: Frame) -> bool:
        """Count a frame, and tell whether it is unlike an upright B-scan, whatever its colour or seams."""
        constant = bool(frame.pixels.min() == frame.pixels.max())
        dim = appearance.is_dim(frame.pixels, frame.white)
        looks = appearance.find_flaw(frame.pixels, frame.white)
        if constant:
            self._flaws.add(Flaw.CONSTANT)
        if frame.flaw:
            self._flaws.add(frame.flaw)
        if frame.stretched:
            self._flaws.add(Flaw.NARROW_RANGE)
        self._appearances[None if frame.flaw else looks] += 1
        return bool(constant or dim or looks)

    def flaws(self, *, from_scanner: bool) -> list[Flaw]:
        """List the file's flaws. Only a scanner's volume may have some poor frames, as at a blink."""
        tolerated = self._appearances.total() / 2 if from_scanner else 0
        flaws = self._flaws | {flaw for flaw, count in self._appearances.items() if flaw and count > tolerated}
        if Flaw.DRAWN in flaws:  # a mask's small values are meant
            flaws.discard(Flaw.NARROW_RANGE)
        return sorted(flaws, key=lambda flaw: flaw.description)


def _identify(task: Task) -> tuple[Format, str]:
    """Find a file's format and the SHA-256 of its bytes."""
    path = Path(task.path)
    with refusing_on_failure(), path.open("rb") as file:
        return recognise(path), hashlib.file_digest(file, "sha256").hexdigest()


def _read_heyex_xml(path: Path) -> Content:
    try:
        with refusing_on_failure():
            listed = listed_bscans(path)
    except Refused as error:
        raise Refused(f"it is a Heidelberg XML export, but {error}", FileKind.DAMAGED_XML) from None
    return Content(listed=listed, reason=None if listed else "a Heidelberg export that lists no B-scan")


class BatchReader:
    """A reader of files. A moved or copied file is recognised by its bytes, and not decoded again."""

    def __init__(self, cache: Cache, preparation: Preparation | None) -> None:
        self._cache = cache
        self._preparation = preparation
        self._pending: dict[ImageKey, np.ndarray] = {}

    def _flush(self) -> None:
        if self._preparation:
            store = image_store(self._cache, self._preparation)
            store.add({key: self._pending[key] for key in store.missing(self._pending)})
        self._pending.clear()

    def _prepare(self, frame: Frame, pixel_hash: str, preparation: Preparation) -> None:
        from octfl.data.preprocess.retina import prepare  # SciPy is slow to import

        depth = frame.metadata.depth
        self._pending[preparation.key(pixel_hash, depth)] = prepare(frame.scaled(), preparation, depth)
        if len(self._pending) * preparation.size**2 > _MAX_PENDING_BYTES:
            self._flush()

    def _decode_frames(self, task: Task) -> Content:
        content = Content()
        tally = _FlawTally()
        for index, frame in enumerate(read_frames(Path(task.path), task.options)):
            pixel_hash = frame.pixel_hash()
            content.add_frame(pixel_hash, frame.metadata)
            if tally.add(frame):
                content.flawed_frames.append(index + 1)
            if self._preparation and index % task.parts == task.part:
                self._prepare(frame, pixel_hash, self._preparation)
        content.flaws = tally.flaws(from_scanner=content.first_metadata != _NO_METADATA)
        return content

    def _decode(self, task: Task, file_format: Format) -> Content:
        try:
            if file_format is Format.HEYEX_XML:
                return _read_heyex_xml(Path(task.path))
            return self._decode_frames(task)
        except NotLoaded as error:
            return Content.not_loaded(error)

    def read(self, tasks: Sequence[Task]) -> list[Content]:
        """Read each file's content. Refusals are not cached, since a missing decoder may yet be installed."""
        contents: dict[Task, Content] = {}
        formats: dict[Task, Format] = {}
        digests: dict[Task, str] = {}
        for task in tasks:
            try:
                formats[task], digests[task] = _identify(task)
            except NotLoaded as error:
                contents[task] = Content.not_loaded(error)

        stored = self._cache.index.contents_by_digest((digest, task.key.options) for task, digest in digests.items())
        known = ready_contents(stored, self._cache, self._preparation)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL|pydicom")  # they can quote a patient's details
            for task, digest in digests.items():
                contents[task] = known.get((digest, task.key.options)) or self._decode(task, formats[task])
        self._flush()

        records = {
            task.key: FileRecord(digests.get(task), content.pixel_hashes, content.patients(), content.dumps())
            for task, content in contents.items()
            if not content.refused
        }
        self._cache.index.add_files(records)
        return [contents[task] for task in tasks]
