"""What an empty round costs on NVFlare, and how time and memory grow with the number of sites."""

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
from benchmarks.common import OCTFL, measure_once, parser, print_table, recorded
from octfl.data.phantoms import write_phantoms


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
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} failed.")
    return {"seconds": round(time.monotonic() - began), "total_mib": total >> 20, "coordinator_mib": coordinator >> 20}


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    work = parser(__doc__, data=False).parse_args().work.absolute()
    install_empty_method(work / "plugin")

    def federation(sites: int) -> Path:
        if not (folder := work / f"sites-{sites}").exists():
            write_phantoms(work / f"phantoms-{sites}", 5 * sites, seed=2)
            octfl.split_data(
                work / f"phantoms-{sites}", out=folder, sites=sites, alpha=100, noisy_share=0, test_share=0
            )
        return folder

    def empty_round(mode: str) -> dict[str, Any]:
        if mode == "simulator":
            octfl.simulate(federation(3), out=work / mode, method="idle", rounds=21)
        else:
            kit = octfl.poc_up(federation(3), workspace=work / "poc")
            try:
                octfl.submit_job(octfl.export_job(out=work / "job", method="idle", rounds=21), kit=kit, out=work / mode)
            finally:
                octfl.poc_down(workspace=work / "poc")
        return {"seconds": round_seconds(work / mode)}

    def many_sites(engine: str, sites: int) -> dict[str, Any]:
        run = work / f"{engine}-{sites}"
        options = [
            "--method=fedavg",
            "--rounds=3",
            "--set=image_size=32",
            f"--set=min_sites={sites}",
            f"--engine={engine}",
        ]
        return watched([OCTFL, "simulate", str(federation(sites)), f"--out={run}", *options]) | {
            "round": round_seconds(run)
        }

    for mode in ("mutual-tls", "simulator"):
        measure_once("empty-round", {"mode": mode}, empty_round)
    for engine, sites in (("nvflare", 3), ("nvflare", 10), ("nvflare", 30), ("local", 30)):
        measure_once("many-sites", {"engine": engine, "sites": sites}, many_sites)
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
        for r in recorded("many-sites")
    ]
    print_table(["engine", "sites", "whole command", "one round", "all processes", "coordinator"], rows)


if __name__ == "__main__":
    main()
