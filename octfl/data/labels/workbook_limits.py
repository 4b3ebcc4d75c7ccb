"""Limits on an `.xlsx` file, checked on its bytes before openpyxl builds an object for each thing in them."""

import re
from collections.abc import Iterator
from zipfile import ZipFile, ZipInfo

MAX_UNPACKED = 512 * 2**20
MAX_STYLE_TAGS = 1_000_000
MAX_CELLS_IN_A_ROW = 2**14  # as in Excel
MAX_CELLS_IN_RANGES = 100_000
# A spreadsheet program's parts unpack to some 10 to 30 times their size, and hold about one tag for each packed byte.
_FREE_BYTES = 16 * 2**20
_BYTES_PER_PACKED_BYTE = 100
_FREE_TAGS = 200_000
_TAGS_PER_PACKED_BYTE = 6
_PIECE = 2**20
_LONGEST_TAG = 4096
_ROW = re.compile(rb"[<:/]row[\s>/]")
_CELL = re.compile(rb"<(?:\w{1,32}:)?c[\s>/]")
_RANGE = re.compile(rb"""[<:](?:mergeCell|hyperlink|comment)\s[^<>]*?\bref\s*=\s*["']([^"'<>]*:[^"'<>]*)["']""")
_LAST_ROW = 2**20


def _pieces(archive: ZipFile, part: ZipInfo) -> Iterator[bytes]:
    """Read a part in pieces that end before a tag. Without its zero bytes, the markup of UTF-16 reads as ASCII."""
    rest = b""
    with archive.open(part) as source:
        while read := source.read(_PIECE):
            piece = rest + read.replace(b"\0", b"")
            last_tag = piece.rfind(b"<", -_LONGEST_TAG)
            cut = len(piece) if last_tag < 0 else last_tag
            rest = piece[cut:]
            yield piece[:cut]
    yield rest


def _check_tags(archive: ZipFile, part: ZipInfo, most: int) -> int:
    """Count a part's tags, and refuse it as soon as they are more than `most`."""
    tags = 0
    for piece in _pieces(archive, part):
        tags += piece.count(b"<")
        if tags > most:
            raise ValueError(f"its part {part.filename} is past the limit of {most:,} tags for a file of its size")
        if b"<!ENTITY" in piece and not part.filename.startswith("xl/media/"):
            raise ValueError(f"its part {part.filename} defines XML entities, which no spreadsheet program writes")
        if not _ROW.search(piece) and len(_CELL.findall(piece)) > MAX_CELLS_IN_A_ROW:
            raise ValueError(f"a row is past the limit of {MAX_CELLS_IN_A_ROW:,} cells")
    return tags


def check_workbook(archive: ZipFile, size: int) -> None:
    """Raise ValueError if a workbook of `size` bytes holds far more than one that people have filled in could."""
    parts = archive.infolist()
    most_bytes = min(MAX_UNPACKED, _FREE_BYTES + _BYTES_PER_PACKED_BYTE * size)
    if sum(part.file_size for part in parts) > most_bytes:
        raise ValueError(f"it unpacks past the limit of {most_bytes >> 20} MiB for a file of its size")
    tags_left = _FREE_TAGS + _TAGS_PER_PACKED_BYTE * size
    for part in parts:
        most = min(tags_left, MAX_STYLE_TAGS) if part.filename == "xl/styles.xml" else tags_left
        tags_left -= _check_tags(archive, part, most)


def check_ranges(archive: ZipFile) -> None:
    """Raise ValueError if merged or linked ranges cover too many cells. To edit a workbook, openpyxl builds each."""
    from openpyxl.utils import range_boundaries  # slow to import

    cells = 0
    ranges = (
        found for part in archive.infolist() for piece in _pieces(archive, part) for found in _RANGE.findall(piece)
    )
    for found in ranges:
        left, top, right, bottom = range_boundaries(found.decode())
        columns = abs(right - left) + 1 if left else MAX_CELLS_IN_A_ROW
        rows = abs(bottom - top) + 1 if top else _LAST_ROW
        cells += columns * rows
        if cells > MAX_CELLS_IN_RANGES:
            raise ValueError(
                f"with {found.decode()}, its merged or linked cells are past the limit of {MAX_CELLS_IN_RANGES:,}"
            )
