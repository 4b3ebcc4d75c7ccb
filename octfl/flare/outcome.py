"""Passing on the progress and the failure of a coordinator that runs in another process."""

import logging
from collections.abc import Iterable
from pathlib import Path

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.flare.names import FAILURE_FILE
from octfl.storage.files import read_mapping
from octfl.storage.versions import Version


def relay(lines: Iterable[str]) -> None:
    """Repeat lines of a `run.log` in this process's progress log."""
    for line in lines:
        *heading, message = line.split("\t", 2)
        log.log(logging.WARNING if "WARNING" in heading else logging.INFO, "%s", message)


def raise_failure(result: Path, advice: str = "") -> None:
    """Raise the error that the coordinator left in a job's result folder, if it left one."""
    if (result / FAILURE_FILE).exists():
        failure = read_mapping(result / FAILURE_FILE, Version.FAILURE)
        if failure["bad_input"]:
            raise InputError(failure["message"])
        raise RunError(f"{failure['message']} {advice}".strip())
