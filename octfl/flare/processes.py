"""Starting NVFlare's processes so that every one of them can be found and stopped."""

import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from octfl.common.errors import InputError

_MARK = "OCTFL_FEDERATION"


def _is_plain(path: Path | str) -> bool:
    """Whether a path survives NVFlare, which splits its command lines at spaces and reads braces as variables."""
    return re.search(r"""[\s'"\\{}$]""", str(path)) is None


def require_plain(kit: Path) -> None:
    """Refuse a place for kits, or for this Python, from which NVFlare could start no job."""
    for path in (kit.resolve(), sys.executable):
        if not _is_plain(path):
            raise InputError(f"NVFlare cannot start jobs under {path}. Use a path without spaces, quotes or braces.")


def plain_temporary_folder() -> Path:
    """A new private folder with a plain path."""
    return Path(tempfile.mkdtemp(prefix="octfl-", dir=None if _is_plain(tempfile.gettempdir()) else "/tmp"))


def plain_python(scratch: Path) -> Path:
    """This interpreter, reached through a link in `scratch` if its own path is not plain."""
    if _is_plain(sys.executable):
        return Path(sys.executable)
    (scratch / "python").symlink_to(sys.prefix)
    return scratch / "python" / Path(sys.executable).relative_to(sys.prefix)


def marked_environment(mark: str, python: Path) -> dict[str, str]:
    """This environment with a mark, which every descendant inherits, and with `python` first on the path."""
    return os.environ | {_MARK: mark, "PATH": f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"}


def marked_processes(mark: str) -> list[psutil.Process]:
    """The other live processes that were started under `mark`. NVFlare's job processes leave their parent's group."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(_MARK) == mark:
                found.append(process)
    return found


def stop_marked(mark: str, grace: float) -> None:
    """Ask the marked processes to end, and kill those that have not after `grace` seconds."""
    polite = grace > 0
    while processes := marked_processes(mark):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.terminate() if polite else process.kill()
        for _ in range(int(10 * grace) if polite else 1):
            if not marked_processes(mark):
                break
            time.sleep(0.1)
        polite = False
