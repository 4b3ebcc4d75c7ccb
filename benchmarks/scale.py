"""What an empty round costs on NVFlare, and how time and memory grow with the numbers of scans and of sites."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

import octfl
from benchmarks.common import OCTFL, measure_once, parser, phantom_federation, print_table, recorded

_CASES = [("local", 3, 1620), ("local", 3, 16200), ("local", 30, 1620), *(("nvflare", n, 1620) for n in (3, 10, 26))]
_SPARE_BYTES = 2 * 2**30


def install_empty_method(folder: Path) -> None:
    """Register it as another package would, for this process and those that it starts."""
    (info := folder / "idle-0.dist-info").mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: idle\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[octfl.methods]\nidle = benchmarks.empty_method:Idle\n")
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(folder), str(Path(__file__).parent.parent.absolute())])


def round_seconds(run: Path) -> float:
    """The median over the rounds after the first."""
    return median(json.loads(line)["seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()[1:])


def watched(command: list[str]) -> dict[str, Any]:
    """Run a command. Returns its time, and the peak memory of all its processes and of the simulator's server."""
    began, total, coordinator = time.monotonic(), 0, 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [
                    (p.memory_info(), " ".join(p.cmdline())) for p in [process, *process.children(recursive=True)]
                ]
                total = max(total, sum(memory.rss - memory.shared for memory, _ in family))
                coordinator = max([coordinator, *(memory.rss for memory, line in family if "simulator_main" in line)])
            if psutil.virtual_memory().available < _SPARE_BYTES:
                process.terminate()
                raise SystemExit(f"{command} was stopped at {total >> 20} MiB, before it used up the memory.")
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return {"seconds": round(time.monotonic() - began), "total_mib": total >> 20, "coordinator_mib": coordinator >> 20}


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    work = parser(__doc__, data=False).parse_args().work.absolute()
    install_empty_method(work / "plugin")

    def empty_round(mode: str) -> dict[str, Any]:
        if mode == "simulator":
            octfl.simulate(phantom_federation(work, 60, 3), out=work / mode, method="idle", rounds=21)
        else:
            kit = octfl.poc_up(phantom_federation(work, 60, 3), workspace=work / "poc")
            try:
                octfl.submit_job(octfl.export_job(out=work / "job", method="idle", rounds=21), kit=kit, out=work / mode)
            finally:
                octfl.poc_down(workspace=work / "poc")
        return {"seconds": round_seconds(work / mode)}

    def grown(engine: str, sites: int, scans: int) -> dict[str, Any]:
        run = work / f"{engine}-{sites}-{scans}"
        os.environ["OCTFL_CACHE"] = f"{run}-cache"
        options = [
            "--method=fedavg",
            "--rounds=2",
            "--set=image_size=32",
            f"--set=min_sites={sites}",
            f"--engine={engine}",
        ]
        found = watched([OCTFL, "simulate", str(phantom_federation(work, scans, sites)), f"--out={run}", *options])
        return found | {"round": round_seconds(run)}

    for mode in ("mutual-tls", "simulator"):
        measure_once("empty-round", {"mode": mode}, empty_round)
    for engine, sites, scans in _CASES:
        measure_once("scale", {"engine": engine, "sites": sites, "scans": scans}, grown)
    print_table(
        ["NVFlare, 3 sites", "empty round"],
        [[r["case"]["mode"], f"{r['seconds']:.2f} s"] for r in recorded("empty-round")],
    )
    rows = [
        [
            *r["case"].values(),
            f"{r['seconds']} s",
            f"{r['round']:.1f} s",
            f"{r['total_mib']} MiB",
            f"{r['coordinator_mib']} MiB" if r["coordinator_mib"] else None,
        ]
        for r in recorded("scale")
    ]
    print_table(["engine", "sites", "scans", "whole command", "second round", "all processes", "coordinator"], rows)


if __name__ == "__main__":
    main()
