"""Comparing names and showing users' text safely."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence


def fold(name: str) -> str:
    """Reduce a name to what stays when case, spacing, word separators and a closing full stop are ignored.

    A whole number is the same with `.0` after it.
    """
    folded = re.sub(r"[\s_]+|(?<=\w)-(?=\w)|\.$", "", unicodedata.normalize("NFKC", name).casefold())
    return whole(folded)


def whole(cell: str) -> str:
    """Drop the decimals that a spreadsheet or data frame adds to a whole number. `1.000` could be a thousand."""
    found = re.fullmatch(r"(-?[0-9]+)[.,](?:00?|0{4,}|0+[eE]\+0+)", cell)
    return found[1] if found else cell


def words(name: str) -> list[str]:
    """Split a name such as `finalDiagnosis_OD2` into its words and numbers, in lower case."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def decoded(raw: bytes, legacy: str) -> tuple[str, str]:
    """Decode text by its byte order mark, or else as UTF-8 or the `legacy` encoding, and name the encoding.

    The two are tried in order, because a statistical detector takes some valid UTF-8 tables for something else.
    """
    from bs4 import UnicodeDammit  # slow to import

    found = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", legacy])
    contradicts_its_mark = found.detector.sniffed_encoding not in (None, found.original_encoding)
    if found.contains_replacement_characters or contradicts_its_mark:
        raise ValueError("its text encoding is unknown")
    return found.unicode_markup or "", found.original_encoding or "utf-8"


def shortened(text: str, most: int = 60) -> str:
    """Cut text that is too long for a message."""
    return text if len(text) <= most else f"{text[: most - 1]}…"


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `B2` before `B10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = sorted(known)
    near = difflib.get_close_matches(name, names, n=1, cutoff=0.6)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(names)}."


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot forge a line or drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spreadsheet_cell(text: str) -> str:
    """Keep a spreadsheet from running `text` as a formula. `plain_cell` undoes this."""
    return f"'{text}" if text.lstrip("'").startswith(tuple("=+-@\t\r")) else text


def plain_cell(cell: str) -> str:
    """Undo `spreadsheet_cell`."""
    return cell[1:] if cell.startswith("'") and spreadsheet_cell(cell[1:]) == cell else cell


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows as aligned columns of text."""
    from tabulate import tabulate  # slow to import

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", disable_numparse=True)


def two_spellings(names: Iterable[str]) -> tuple[str, str] | None:
    """The first two names that differ only in case, spacing or word separators."""
    seen: dict[str, str] = {}
    for name in names:
        if seen.setdefault(fold(name), name) != name:
            return seen[fold(name)], name
    return None


def counted(number: int, noun: str, plural: str | None = None) -> str:
    """Such as `1 scan` or `1,200 scans`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {plural or noun + 's'}"
