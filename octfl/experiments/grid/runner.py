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
from octfl.experiments.grid.file import Cell
from octfl.experiments.grid.folder import GridFolder, Outcome
from octfl.experiments.grid.hardware import machine
from octfl.experiments.simulation.simulate import simulate
from octfl.experiments.split.federation import split_data
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.reporting.lines import read_lines
from octfl.reporting.stored import METRICS
from octfl.storage.files import write_atomic
from octfl.storage.versions import Version

_BULKY = ("model", "sites", "tensorboard")


class SourceData:
    """The data folder, its number of labelled scans, and a hash that is equal wherever it is copied."""

    def __init__(self, folder: Path) -> None:
        scans = [scan for scan in take_inventory(folder, Cache(user_cache())).scans if scan.label is not None]
        listing = json.dumps([(scan.file, scan.pixel_hash, scan.label) for scan in scans])
        self.folder, self.count, self.hash = folder, len(scans), hashlib.sha256(listing.encode()).hexdigest()
        if len({scan.label for scan in scans}) < 2:
            raise InputError(f"{folder} has fewer than two classes. Give a folder with one sub-folder for each class.")


def _scores(summary: Mapping[str, Any]) -> dict[str, float | None]:
    test, truth, sites = summary["test"] or {}, summary["truth"] or {}, summary["sites"]
    right = [
        site["verdict"] == ("noisy" if name in truth.get("noisy_sites", []) else "clean")
        for name, site in sites.items()
    ]
    return {
        **{name: test.get(name) for name in ("accuracy", "macro_f1")},
        "identification": sum(right) / len(right) if any(site["verdict"] for site in sites.values()) else None,
        **{name: truth.get(name) for name in ("recovery", "precision", "false_corrections")},
        "edits": sum(site["edits"] or 0 for site in sites.values()),
    }


class Runner:
    """A runner of cells on the `local` engine. With `keep`, it deletes neither federations nor models."""

    def __init__(self, folder: GridFolder, scans: SourceData, keep: bool) -> None:
        self._folder, self._scans, self._keep = folder, scans, keep

    def _federation(self, cell: Cell) -> tuple[Path, FileLock]:
        home = self._folder.root / "federations" if self._keep else self._folder.work
        return home / cell.condition, FileLock(self._folder.work / f"{cell.condition}.lock")

    def _split(self, cell: Cell) -> Path:
        path, lock = self._federation(cell)
        with lock:
            if not path.exists():
                noise = {"noise": cell.noise.kind, **cell.noise.model_dump(exclude={"kind"})}
                split_data(self._scans.folder, out=path, seed=cell.seed, **cell.split.model_dump(), **noise)
        return path

    def release(self, cell: Cell) -> None:
        """Delete the cell's copy of the scans, unless a run is using it. The same one can be made again."""
        path, lock = self._federation(cell)
        with lock:
            running = [key for key, outcome in self._folder.outcomes().items() if outcome.status == "running"]
            busy = any(key.startswith(f"{cell.condition}/") for key in running)
            if path.exists() and not busy and not self._keep:
                bin_ = path.with_name(f"{path.name}.deleted")  # so that an interrupted deletion leaves no half split
                shutil.rmtree(bin_, ignore_errors=True)
                shutil.rmtree(path.rename(bin_))

    def run(self, cell: Cell, seen: Outcome | None, heading: str) -> None:
        """Run or resume a cell, unless another process has it, or has ended it since its record was `seen`."""
        try:
            held = FileLock(self._folder.work / f"{cell.condition}_{cell.name}.lock").acquire(blocking=False)
        except Timeout:
            log.info("%s: another process is running it", heading)
            return
        with held:
            before = self._folder.outcomes().get(cell.key)
            stale = before is None or before.differences(cell) or before.data != self._scans.hash
            if before and before.status == "done":
                return
            if before and not stale and before.status != "running" and before != seen:
                return
            if stale:
                shutil.rmtree(self._folder.run(cell), ignore_errors=True)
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
        if outcome.status == "done" and not self._keep:
            (run / CHECKPOINT).unlink()
            for name in _BULKY:
                shutil.rmtree(run / name, ignore_errors=True)
        gc.collect()  # a run's networks lie in reference cycles

    def _simulate(self, cell: Cell, run: Path, outcome: Outcome) -> None:
        federation, resume = self._split(cell), (run / CHECKPOINT).exists()
        if not resume:
            shutil.rmtree(run, ignore_errors=True)
        earlier = sum(record.seconds for record in Checkpoint.load(run).history) if resume else 0
        began, settings = time.monotonic(), cell.settings.model_dump(exclude=cell.settings._unused())
        summary = simulate(federation, out=run, method=cell.method, engine="local", resume=resume, **settings)
        outcome.seconds, outcome.scores = round(earlier + time.monotonic() - began, 2), _scores(summary)
        scored = [line for line in read_lines(run / METRICS, Version.METRICS) if line["test"]]
        outcome.curve = [(line["round"], round(line["test"]["accuracy"], 4)) for line in scored]
        outcome.status = "done"
