"""Starting NVFlare's processes so that every one of them can be found and stopped.

NVFlare's job processes leave their parent's process group. They do inherit its environment, so a mark in an
environment variable identifies them.
"""

import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from octfl.common.errors import InputError

_MARK_VARIABLE = "OCTFL_FEDERATION"
_POLL_SECONDS = 0.1


def _is_safe(path: Path | str) -> bool:
    """Whether NVFlare can use a path. It splits command lines at spaces, and reads braces as variables."""
    return re.search(r"""[\s'"\\{}$]""", str(path)) is None


def require_safe_paths(kit: Path) -> None:
    """Raise `InputError` if the path of the kit, or of this Python, would keep NVFlare from starting jobs."""
    for path in (kit.resolve(), sys.executable):
        if not _is_safe(path):
            raise InputError(f"NVFlare cannot start jobs under {path}. Use a path without spaces, quotes or braces.")


def safe_temporary_folder() -> Path:
    """Make a private temporary folder whose path NVFlare can use."""
    parent = tempfile.gettempdir()
    return Path(tempfile.mkdtemp(prefix="octfl-", dir=parent if _is_safe(parent) else "/tmp"))


def safe_python(scratch: Path) -> Path:
    """A path of this interpreter that NVFlare can use: its own, or else one through a symlink in `scratch`."""
    if _is_safe(sys.executable):
        return Path(sys.executable)
    (scratch / "python").symlink_to(sys.prefix)
    return scratch / "python" / Path(sys.executable).relative_to(sys.prefix)


def marked_environment(mark: str, python: Path) -> dict[str, str]:
    """This process's environment, with `mark` added and with `python` first on the PATH."""
    search_path = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return os.environ | {_MARK_VARIABLE: mark, "PATH": search_path}


def marked_processes(mark: str) -> list[psutil.Process]:
    """The live processes, other than this one, whose environment has `mark`."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid != os.getpid() and process.environ().get(_MARK_VARIABLE) == mark:
                processes.append(process)
    return processes


def stop_marked(mark: str, grace: float) -> None:
    """Terminate the marked processes, and kill any that are left after `grace` seconds."""
    if grace > 0:
        for process in marked_processes(mark):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        deadline = time.monotonic() + grace
        while marked_processes(mark) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
    while survivors := marked_processes(mark):
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_SECONDS)
