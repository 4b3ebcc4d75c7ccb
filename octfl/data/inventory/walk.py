"""Listing the files of a data folder."""

import os
import unicodedata
from collections import deque
from pathlib import Path

from octfl.common.text import natural
from octfl.data.records import LeftOut

MAX_DEPTH = 32
_BAD_NAME = "its name is not UTF-8, or the locale is not; rename it, or set PYTHONUTF8=1"
_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "$recycle.bin", "@eadir"}


def is_system_file(name: str) -> bool:
    """Tell whether an operating system or editor left this file or folder behind."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def _why_not_entered(folder: Path, root: Path, entered: dict[Path, str], depth: int) -> str | None:
    if depth > MAX_DEPTH:
        return f"it is past the limit of {MAX_DEPTH} folders deep; move the scans higher up"
    if folder in entered:
        return f"it leads to {entered[folder] or 'the data folder'}, which is read already; remove the link"
    if folder in root.parents:
        return "it leads to a folder above the data folder; remove the link"
    return None


def _is_undecodable(name: str) -> bool:
    """Tell whether a name holds the surrogates that stand for bytes which the locale cannot decode."""
    return not name.isascii() and any("\ud800" <= character <= "\udfff" for character in name)


def walk(root: Path) -> tuple[list[str], list[LeftOut]]:
    """List the relative paths of the files to read, in natural order, and what was passed over.

    Links are followed, but no folder is entered twice, and a real folder wins over a link to it.
    """
    files: list[str] = []
    left_out: list[LeftOut] = []
    entered: dict[Path, str] = {}
    root = root.resolve()
    pending = deque([""])
    while pending:
        prefix = pending.pop()
        try:
            folder = (root / prefix).resolve()
            reason = _why_not_entered(folder, root, entered, depth=prefix.count("/"))
            if reason:
                left_out.append(LeftOut(prefix, reason, refused=True))
                continue
            entered[folder] = prefix
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            left_out.append(LeftOut(prefix, f"{error.strerror}; check the folder's permissions", refused=True))
            continue
        for entry in entries:
            name = prefix + entry.name
            if is_system_file(entry.name):
                left_out.append(LeftOut(name, "hidden or system file"))
            elif entry.is_dir(follow_symlinks=False):
                pending.append(f"{name}/")
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112 (it never raises)
                pending.appendleft(f"{name}/")  # after every real folder
            elif _is_undecodable(name):
                left_out.append(LeftOut(ascii(name)[1:-1], _BAD_NAME, refused=True))
            else:
                files.append(name)
    return sorted(files, key=lambda name: natural(unicodedata.normalize("NFC", name))), left_out
