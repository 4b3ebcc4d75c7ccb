"""Running a grid's cells. Any number of processes may do so in one folder."""

import errno
import gc
import hashlib
import json
import shutil
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from octfl.common.errors import InputError, OctflError
from octfl.common.progress import log
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.experiments.grid.cells import Cell
from octfl.experiments.grid.folder import GridFolder, Outcome
from octfl.experiments.grid.hardware import machine
from octfl.experiments.simulation.simulate import simulate
from octfl.experiments.split.federation import split_data
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.reporting.lines import read_lines
from octfl.reporting.stored import METRICS
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version

_BULKY_FOLDERS = ("model", "sites", "tensorboard")
_SECONDS_OF_A_SMALL_RUN = 10


class SourceData:
    """The data folder, its number of labelled scans, and a hash that is equal wherever it is copied."""

    def __init__(self, folder: Path) -> None:
        inventory = take_inventory(folder, Cache(user_cache()))
        scans = [scan for scan in inventory.scans if scan.label is not None]
        if len({scan.label for scan in scans}) < 2:
            raise InputError(f"{folder} has fewer than two classes. Give a folder with one sub-folder for each class.")
        listing = json.dumps([(scan.file, scan.pixel_hash, scan.label) for scan in scans])
        self.folder = folder
        self.count = len(scans)
        self.hash = hashlib.sha256(listing.encode()).hexdigest()


def _identification_accuracy(sites: Mapping[str, Any], noisy_sites: list[str]) -> float | None:
    """Compute the share of the sites whose verdict is right, or None if the method judges no site."""
    if not any(site["verdict"] for site in sites.values()):
        return None
    true_verdicts = {name: "noisy" if name in noisy_sites else "clean" for name in sites}
    return sum(site["verdict"] == true_verdicts[name] for name, site in sites.items()) / len(sites)


def _scores(summary: Mapping[str, Any]) -> dict[str, float | None]:
    test = summary["test"] or {}
    truth = summary["truth"] or {}
    return {
        "accuracy": test.get("accuracy"),
        "macro_f1": test.get("macro_f1"),
        "identification": _identification_accuracy(summary["sites"], truth.get("noisy_sites", [])),
        "recovery": truth.get("recovery"),
        "precision": truth.get("precision"),
        "false_corrections": truth.get("false_corrections"),
        "edits": sum(site["edits"] or 0 for site in summary["sites"].values()),
    }


class Runner:
    """Runs cells on the `local` engine. With `keep_runs`, it deletes neither federations nor models."""

    def __init__(self, folder: GridFolder, scans: SourceData, keep_runs: bool) -> None:
        self._folder = folder
        self._scans = scans
        self._keep_runs = keep_runs

    def _federation(self, cell: Cell) -> tuple[Path, FileLock]:
        home = self._folder.root / "federations" if self._keep_runs else self._folder.work
        return home / cell.condition, FileLock(self._folder.work / f"{cell.condition}.lock")

    def _make_federation(self, cell: Cell) -> Path:
        path, lock = self._federation(cell)
        with lock:
            if not path.exists():
                split_data(
                    self._scans.folder,
                    out=path,
                    seed=cell.seed,
                    noise=cell.noise.kind,
                    rate=cell.noise.rate,
                    transitions=cell.noise.transitions,
                    **cell.split.model_dump(),
                )
        return path

    def delete_federation(self, cell: Cell) -> None:
        """Delete the cell's copy of the scans, unless a run is using it. The same one can be made again."""
        path, lock = self._federation(cell)
        with lock:
            running = [key for key, outcome in self._folder.outcomes().items() if outcome.status == "running"]
            busy = any(key.startswith(f"{cell.condition}/") for key in running)
            if path.exists() and not busy and not self._keep_runs:
                trash = path.with_name(f"{path.name}.deleted")  # so that an interrupted deletion leaves no half split
                shutil.rmtree(trash, ignore_errors=True)
                shutil.rmtree(path.rename(trash))

    def run(self, cell: Cell, seen: Outcome | None, heading: str) -> None:
        """Run or resume a cell, unless another process has it, or has ended it since its record was `seen`."""
        try:
            held = FileLock(self._folder.work / f"{cell.condition}_{cell.name}.lock").acquire(blocking=False)
        except Timeout:
            log.info("%s: another process is running it", heading)
            return
        with held:
            recorded = self._folder.outcomes().get(cell.key)
            if recorded and recorded.status == "done":
                return
            if recorded is None or recorded.mismatch(cell, self._scans.hash):
                shutil.rmtree(self._folder.run(cell), ignore_errors=True)
            elif recorded.status != "running" and recorded != seen:
                return  # it has just failed in another process
            log.info("%s", heading)
            self._attempt(cell)

    def _attempt(self, cell: Cell) -> None:
        run = self._folder.run(cell)
        outcome = Outcome(
            status="running",
            method=cell.method,
            settings=cell.settings.model_dump(mode="json"),
            data=self._scans.hash,
            hardware=machine(cell.settings.device),
            pins_settings=cell.name in self._folder.pinned_settings(),
        )
        self._folder.record(cell, outcome)
        try:
            self._simulate(cell, run, outcome)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # a full disk would fail every later cell too
            outcome.status = "refused" if isinstance(error, InputError) else "failed"
            outcome.message = str(error)
            if not isinstance(error, OctflError):
                write_atomic(run / "error.log", traceback.format_exc())
                outcome.message = f"An unexpected error, {error!r}. See error.log in the cell's folder."
            log.warning("%s: %s. %s", cell, outcome.status, outcome.message)
        self._folder.record(cell, outcome)
        if outcome.status == "done" and not self._keep_runs:
            for state_file in run.glob("*.safetensors"):
                state_file.unlink()
            for name in _BULKY_FOLDERS:
                shutil.rmtree(run / name, ignore_errors=True)
        if not 0 < outcome.seconds < _SECONDS_OF_A_SMALL_RUN:
            gc.collect()  # a run's networks lie in reference cycles

    def _simulate(self, cell: Cell, run: Path, outcome: Outcome) -> None:
        """Run the cell into the folder `run`, and fill `outcome` in."""
        federation = self._make_federation(cell)
        resume = (run / CHECKPOINT).exists()
        if resume:
            earlier_seconds = sum(record.seconds for record in Checkpoint.load(run).history)
        else:
            earlier_seconds = 0
            shutil.rmtree(run, ignore_errors=True)
        settings = cell.settings.model_dump()
        began = time.monotonic()
        summary = simulate(
            federation,
            out=run,
            method=cell.method,
            engine="local",
            resume=resume,
            scores_only=not self._keep_runs,
            **settings,
        )
        outcome.seconds = round(earlier_seconds + time.monotonic() - began, 2)
        outcome.scores = _scores(summary)
        scored_rounds = [line for line in read_lines(run / METRICS, Version.METRICS) if line["test"]]
        outcome.curve = [(line["round"], round(line["test"]["accuracy"], 4)) for line in scored_rounds]
        outcome.status = "done"
