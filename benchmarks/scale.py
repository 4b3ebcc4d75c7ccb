"""How the time and memory of two rounds of `fedavg` grow with the numbers of scans and sites."""

import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.support.commands import OCTFL
from benchmarks.support.phantoms import phantom_federation
from benchmarks.support.results import Case, Row, print_table, read_rows

SEEDS = ()
_MIB = 2**20
_SPARE_BYTES = 2 * 2**30


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for sites, scans in ((3, 1620), (3, 16200), (30, 1620)):
        yield {"engine": "local", "sites": sites, "scans": scans}
    for sites in (3, 10, 26):
        yield {"engine": "nvflare", "sites": sites, "scans": 1620}


def _memory(process: psutil.Process) -> tuple[int, int]:
    """The unshared memory of a process and its descendants, and the resident size of the simulator's server."""
    total = 0
    server = 0
    for member in [process, *process.children(recursive=True)]:
        memory = member.memory_info()
        total += memory.rss - memory.shared
        if "simulator_main" in " ".join(member.cmdline()):
            server = max(server, memory.rss)
    return total, server


def _watch(command: list[str], cache: Path) -> Row:
    """Run a command, and return its time and peak memory."""
    peak = 0
    server_peak = 0
    began = time.monotonic()
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OCTFL_CACHE": str(cache)}) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                total, server = _memory(process)
                peak = max(peak, total)
                server_peak = max(server_peak, server)
            if psutil.virtual_memory().available < _SPARE_BYTES:
                process.terminate()
                raise SystemExit(f"{command} was stopped at {peak // _MIB} MiB, before it used up the memory.")
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    seconds = round(time.monotonic() - began)
    return {"seconds": seconds, "total_mib": peak // _MIB, "coordinator_mib": server_peak // _MIB}


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    federation = phantom_federation(scratch, case["scans"], case["sites"])
    run = scratch / "run"
    command = [OCTFL, "simulate", str(federation), f"--out={run}", "--method=fedavg", f"--engine={case['engine']}"]
    settings = ["--rounds=2", "--set=image_size=32", f"--set=min_sites={case['sites']}"]
    settings += ["--set=frozen_stages=0", "--set=closed_form_head=false"]
    row = _watch([*command, *settings], scratch / "cache")
    return row | {"round": read_rows(run / "metrics.jsonl")[-1]["seconds"]}


def report(rows: list[Row]) -> None:
    lines = [
        [*row["case"].values(), row["seconds"], f"{row['round']:.1f}", row["total_mib"], row["coordinator_mib"] or None]
        for row in rows
    ]
    print_table(["engine", "sites", "scans", "command, s", "second round, s", "peak, MiB", "server, MiB"], lines)
