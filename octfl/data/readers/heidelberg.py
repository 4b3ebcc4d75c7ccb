"""Heidelberg's `.vol` and `.e2e` files, in eyepy's display scale. eyepy is an optional extra.

eyepy's volume objects are not used: they hold a whole file in memory, turn down line, circle and star scans, and drop
unreadable series without a word.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, timedelta
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from octfl.data.readers.findings import DAMAGED, Flaw, Refused
from octfl.data.readers.frame import DecodeOptions, Frame, Metadata, check_size, plausible_spacing
from octfl.data.readers.geometry import describes_circle
from octfl.data.readers.heyex_xml import HEIDELBERG
from octfl.data.readers.identifiers import eye_of, patient_id, short_digest

_VOL_HEADER = struct.Struct("<12x3Id8xd2I28x4sQi36xI21s3xd1876x")
_PATTERNS = {1: "line", 2: "circle", 3: "volume", 4: "fast volume", 5: "star"}
_NO_DATA = np.finfo(np.float32).max
_MIN_BSCAN_HEADER_BYTES = 256

_E2E_FIRST_DIRECTORY = 36  # its offset
_E2E_ENTRY_BYTES = 44
_E2E_CONTAINER_BYTES = 60
_E2E_IMAGE_HEADER = struct.Struct("<5I")
_E2E_BSCAN = 0x02200201  # the kind of image

# The types of an .e2e directory's entries
_IMAGE = 0x40000000
_PATIENT = 9
_LATERALITY = 11
_STRUCTURE = 9005
_PATTERN = 9006
_EXAMINED = 10005

_SeriesKey = tuple[int, int, int]
"""The ids of a patient, a study and a series in the scanner's database."""


class _VolHeader(NamedTuple):
    width: int
    bscans: int
    height: int
    pixel_width: float
    pixel_height: float
    localizer_width: int
    localizer_height: int
    eye: bytes
    examined: int
    pattern: int
    database_id: int
    patient_id: bytes
    birth_date: float


def _eyepy(module: str) -> Any:
    try:
        return import_module(f"eyepy.{module}")
    except ImportError:
        raise Refused("Heidelberg files need eyepy; run pip install 'octfl[heidelberg]'") from None


def _text(raw: bytes) -> str:
    return raw.split(b"\0")[0].decode("latin-1")


def _patient(given: str | None, internal: int) -> str | None:
    """Choose the patient's id: the one that the clinic typed, or else the number in the scanner's database."""
    return patient_id(given) or (f"heyex-{internal}" if internal > 0 else None)


def _day(ticks: int) -> str | None:
    """Convert a Windows time, in tenths of a microsecond since 1601, to a date."""
    days = ticks // (24 * 3600 * 10**7)
    return (date(1601, 1, 1) + timedelta(days)).isoformat() if 0 < days < 10**6 else None


def read_vol(path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Read the B-scans of a raw export, without its localizer."""
    to_display = _eyepy("core.utils").from_vol_intensity
    with path.open("rb") as file:
        header = _VolHeader(*_VOL_HEADER.unpack(file.read(_VOL_HEADER.size)))
        check_size(header.height, header.width, header.bscans)
        start = _VOL_HEADER.size + header.localizer_width * header.localizer_height
        file.seek(start + 12)
        bscan_header_bytes = int.from_bytes(file.read(4), "little")
        pixel_bytes = 4 * header.height * header.width
        stride = bscan_header_bytes + pixel_bytes
        if bscan_header_bytes < _MIN_BSCAN_HEADER_BYTES or path.stat().st_size < start + header.bscans * stride:
            raise Refused(DAMAGED)
        metadata = Metadata(
            patient=_patient(_text(header.patient_id), header.database_id),
            eye=eye_of(_text(header.eye)),
            series=_PATTERNS.get(header.pattern),
            visit=_day(header.examined),
            birth_digest=short_digest(header.birth_date),
            circle=_PATTERNS.get(header.pattern) == "circle",
            device=HEIDELBERG,
            spacing=plausible_spacing(header.pixel_height, header.pixel_width),
        )
        for index in range(options.first - 1, header.bscans):
            file.seek(start + index * stride + bscan_header_bytes)
            raw = np.frombuffer(file.read(pixel_bytes), "<f4").reshape(header.height, header.width)
            raw = np.where((raw > 0) & (raw < _NO_DATA), raw, np.float32(0))
            flaw = Flaw.SATURATED if (raw > 1).mean() > 0.1 else None
            yield Frame(to_display(raw), 255, metadata, flaw)


class _E2eFile:
    """An open `.e2e` file: a chain of directories, whose entries belong to a patient, study, series or slice."""

    def __init__(self, file: BinaryIO, end: int) -> None:
        self.file = file
        self.end = end
        self.format = _eyepy("io.he.e2e_format")
        self.details: dict[tuple[int, ...], Any] = {}
        self.images: dict[_SeriesKey, list[Any]] = defaultdict(list)
        for entry in sorted(self._entries(), key=lambda entry: entry.start):
            series = entry.patient_id, entry.study_id, entry.series_id
            if entry.type == _IMAGE and entry.slice_id >= 0:
                self.images[series].append(entry)
            else:
                owner = series[:1] if entry.type == _PATIENT else series
                self.details.setdefault((int(entry.type), *owner), entry)

    def _directory(self, offset: int) -> Any:
        self.file.seek(offset)
        return self.format.header_format.parse_stream(self.file)

    def _entries(self) -> Iterator[Any]:
        offset = self._directory(_E2E_FIRST_DIRECTORY).current
        limit = self.end
        while offset:
            directory = self._directory(offset)
            if offset + directory.num_entries * _E2E_ENTRY_BYTES > limit:  # this also stops a chain that loops
                raise Refused(DAMAGED)
            for _ in range(directory.num_entries):
                entry = self.format.folderheader_format.parse_stream(self.file)
                if entry.start > entry.pos:
                    yield entry
            limit = offset
            offset = directory.prev

    def _detail(self, *key: int) -> Any:
        """Read an item that describes the scans, if it is there and can be understood."""
        with suppress(Exception):
            self.file.seek(self.details[key].start)
            return self.format.datacontainer_format.parse_stream(self.file).item
        return None

    def metadata(self, series: _SeriesKey) -> Metadata:
        """Read a series' metadata: whom and what it shows."""
        patient = self._detail(_PATIENT, series[0])
        side = self._detail(_LATERALITY, *series)
        time = self._detail(_EXAMINED, *series)
        descriptions = [self._detail(_STRUCTURE, *series), self._detail(_PATTERN, *series)]
        words = [item.text[0] for item in descriptions if item and item.text]
        return Metadata(
            patient=_patient(patient and patient.patient_id, series[0]),
            eye=eye_of(side and side.laterality.name),
            series=", ".join(words) or None,
            series_id=str(series[2]),
            visit=time.examination_time[:10] if time and not time.examination_time.startswith("1601") else None,
            birth_digest=short_digest(patient and patient.birthdate),
            sex=patient.sex if patient and patient.sex in ("F", "M") else None,
            circle=describes_circle(" ".join(words), single=False),
            device=HEIDELBERG,
        )

    def bscan_offsets(self, series: _SeriesKey) -> list[int] | None:
        """List the offsets of a series' B-scans, in order, or return None if one of them is damaged."""
        starts: dict[int, int] = {}
        for entry in self.images[series]:
            if entry.start + _E2E_CONTAINER_BYTES + max(entry.size, _E2E_IMAGE_HEADER.size) > self.end:
                return None
            self.file.seek(entry.start + _E2E_CONTAINER_BYTES)
            _, kind, values, height, width = _E2E_IMAGE_HEADER.unpack(self.file.read(_E2E_IMAGE_HEADER.size))
            if kind == _E2E_BSCAN:
                if not 0 < values == height * width <= entry.size // 2:
                    return None
                check_size(height, width, len(starts) + 1)
                starts.setdefault(entry.slice_id, entry.start)
        return [starts[number] for number in sorted(starts)]

    def stored_values(self, start: int) -> np.ndarray:
        """Read the 16-bit values of one B-scan."""
        self.file.seek(start + _E2E_CONTAINER_BYTES)
        *_, height, width = _E2E_IMAGE_HEADER.unpack(self.file.read(_E2E_IMAGE_HEADER.size))
        return np.frombuffer(self.file.read(2 * height * width), "<u2").reshape(height, width)


def e2e_intensity(stored: np.ndarray) -> np.ndarray:
    """Convert stored values to linear ones. They are unsigned floats, with 6 bits of exponent and 10 of mantissa."""
    mantissa = 1 + (stored & 1023) / 1024
    exponent = (stored >> 10).astype(int) - 63
    return np.ldexp(mantissa, exponent).astype(np.float32)


@cache
def _e2e_grey_tables() -> tuple[np.ndarray, np.ndarray]:
    """Tabulate each stored value's grey level, and the level that the pixel hash covers.

    The hash is defined on eyepy's decoding, which reverses the mantissa's bits. Audit logs hold such hashes, and a hash
    chain cannot be rewritten.
    """
    stored = np.arange(2**16)
    greys = _eyepy("core.utils").from_e2e_intensity(e2e_intensity(stored))
    reversed_mantissa = sum(((stored >> bit) & 1) << (9 - bit) for bit in range(10))
    return greys, greys[(stored & ~1023) | reversed_mantissa]


def read_e2e(path: Path, options: DecodeOptions) -> Iterator[Frame]:
    """Read the B-scans of every series, numbered on from one series to the next."""
    greys, hashed_greys = _e2e_grey_tables()
    with path.open("rb") as file:
        e2e = _E2eFile(file, path.stat().st_size)
        frames = []
        flaw = None
        for series in sorted(e2e.images):
            offsets = e2e.bscan_offsets(series)
            if offsets is None:
                flaw = Flaw.DAMAGED_SERIES
            else:
                metadata = e2e.metadata(series)
                frames += [(offset, metadata) for offset in offsets]
        if not frames:
            raise Refused(DAMAGED if flaw else "no B-scan is found in it; if it holds any, export DICOM or images")
        check_size(1, 1, len(frames))
        for offset, metadata in frames[options.first - 1 :]:
            stored = e2e.stored_values(offset)
            yield Frame(greys[stored], 255, metadata, flaw, hashed_pixels=hashed_greys[stored])
