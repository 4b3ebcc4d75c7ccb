"""Passing on the log and the failure of a coordinator that runs in another process."""

import logging
from collections.abc import Iterable
from pathlib import Path

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.flare.names import FAILURE_FILE
from octfl.storage.files import read_mapping, write_json
from octfl.storage.versions import Version


def relay_log(lines: Iterable[str]) -> None:
    """Repeat lines of a `run.log`, which have a time, a level and a message, in this process's log."""
    for line in lines:
        *time_and_level, message = line.split("\t", 2)
        log.log(logging.WARNING if "WARNING" in time_and_level else logging.INFO, "%s", message)


def store_failure(results: Path, message: str, *, bad_input: bool) -> None:
    """Store the coordinator's error in a job's result folder."""
    write_json(results / FAILURE_FILE, {"message": message, "bad_input": bad_input}, Version.FAILURE)


def raise_stored_failure(results: Path, advice: str) -> None:
    """Raise the error stored in a job's result folder, if there is one. `advice` says how to resume the run."""
    if not (results / FAILURE_FILE).exists():
        return
    failure = read_mapping(results / FAILURE_FILE, Version.FAILURE)
    if failure["bad_input"]:
        raise InputError(failure["message"])
    raise RunError(f"{failure['message']} {advice}")
