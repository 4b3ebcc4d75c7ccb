"""What the benchmarks share: their arguments, the machine's description, and result files that can resume."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import octfl
from octfl.data.phantoms import write_phantoms
from octfl.experiments.grid.hardware import machine

RESULTS = Path(__file__).parent / "results"
OCTFL = str(Path(sys.executable).with_name("octfl"))
# A child's ru_maxrss starts from its parent's, so the command reports its own peak. This needs Linux.
WITH_PEAK_MEMORY = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
from octfl.cli import main
main()
"""


def parser(description: str | None, *, data: bool, work: bool = True) -> argparse.ArgumentParser:
    """Arguments for the real scans, if `data`, and for a scratch folder, if `work`."""
    arguments = argparse.ArgumentParser(description=description)
    if data:
        arguments.add_argument("data", type=Path, help="a folder of real scans; docs/benchmarks.md says which")
    if work:
        arguments.add_argument("--work", type=Path, required=True, help="a scratch folder")
    return arguments


def phantom_federation(work: Path, scans: int, sites: int) -> Path:
    """Even sites of phantoms with right labels, and no test set. It is written once."""
    phantoms, federation = work / f"phantoms-{scans}", work / f"phantoms-{scans}-at-{sites}-sites"
    if not federation.exists():
        write_phantoms(phantoms, scans // 4, seed=1)
        octfl.split_data(phantoms, out=federation, sites=sites, alpha=1000, noisy_share=0, test_share=0)
    return federation


def recorded(name: str) -> list[dict[str, Any]]:
    """The rows of `results/NAME.jsonl`, or of `NAME.jsonl` if the name is an absolute path."""
    path = RESULTS / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def measure_once(name: str, case: dict[str, Any], measure: Callable[..., dict[str, Any]]) -> None:
    """Append `measure(**case)` to the results, unless they hold that case. Delete the file to measure afresh."""
    if all(row["case"] != case for row in recorded(name)):
        row = {"case": case, **measure(**case), "machine": machine()}
        path = RESULTS / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(row, file=sys.stderr, flush=True)


def print_table(header: list[str], rows: list[list[object]]) -> None:
    """A Markdown table, with floats as percentages."""
    lines: list[Sequence[object]] = [header, ["---"] * len(header), *rows]
    for row in lines:
        print(
            "| " + " | ".join(f"{c:.1%}" if isinstance(c, float) else "–" if c is None else str(c) for c in row) + " |"
        )
    print()
