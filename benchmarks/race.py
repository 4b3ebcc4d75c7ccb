"""Accuracy against seconds: octfl with wrong labels, against the usual FedAvg of ResNet-18 with every label right.

Times are of whole commands, from a cold cache.
"""

import json
import re
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import octfl
from benchmarks.common import RESULTS, measure_once, parser, print_table, recorded
from benchmarks.speed_weights import write_usual_start
from benchmarks.timing import run_timed
from octfl.storage.files import usable_cores
from octfl.training.device import choose_compute

SITES, ROUNDS, SEED = 4, 20, 4
PEER, FAST = "usual FedAvg", "concord-fast"
PROGRAMS = [(FAST, "local"), (PEER, "local"), ("concord", "local"), (FAST, "nvflare"), (PEER, "nvflare")]
FIGURE = Path(__file__).parents[1] / "docs/images/race.png"
Curves = dict[tuple[str, str, str], list[list[float]]]
"""Pairs of seconds and accuracy, by data set, program and engine."""


def _federation(data: Path, work: Path, rate: float) -> Path:
    """The same split, whatever the two noisy sites' `rate` of wrong labels."""
    if not (federation := work / f"race-{data.name}-{rate}").exists():
        octfl.split_data(data, out=federation, sites=SITES, alpha=5, noisy_share=0.5, rate=rate, seed=SEED)
    return federation


def _peer(federation: Path, scratch: Path, engine: str, device: str) -> list[list[float]]:
    write_usual_start(start := scratch / "start.pt", "resnet18", "imagenet", federation, choose_compute(device))
    module, side_by_side = ("usual_script", 1) if engine == "local" else ("usual_job", SITES)
    options = {"backbone": "resnet18", "weights": start, "rounds": ROUNDS, "device": device}
    options["workers"] = min(usable_cores() // side_by_side, 8)
    command, began = [f"benchmarks.{module}", str(federation), *(f"--{k}={v}" for k, v in options.items())], time.time()
    seconds, output = run_timed(command, scratch, device, 7200)
    clocks, scores = (re.findall(rf"^{label} (\S+)$", output, re.MULTILINE) for label in ("clock", "test accuracy"))
    times = [float(clock) - began for clock in clocks[:-1]]
    return [[t, float(score)] for t, score in zip([*times, seconds], scores, strict=True)]


def _ours(federation: Path, scratch: Path, method: str, engine: str, device: str) -> list[list[float]]:
    command = ["octfl", "simulate", str(federation), f"--method={method}", f"--engine={engine}", "--out=run"]
    seconds, _ = run_timed([*command, f"--seed={SEED}", f"--set=device={device}"], scratch, device, 7200)
    rounds = [json.loads(line) for line in (scratch / "run/metrics.jsonl").read_text().splitlines()]
    rounds[-1]["test"] = json.loads((scratch / "run/summary.json").read_text())["test"]
    before_end = list(accumulate((line["seconds"] for line in rounds[:0:-1]), initial=0))[::-1]
    return [[seconds - t, line["test"]["accuracy"]] for t, line in zip(before_end, rounds, strict=True) if line["test"]]


def _print_table(curves: Curves) -> None:
    table: list[list[object]] = []
    for (data, program, engine), curve in curves.items():
        (seconds, accuracy), peer = curve[-1], curves.get((data, PEER, engine)) if program != PEER else None
        reached = next((f"{t:.0f} s" for t, found in peer or () if found >= accuracy), "never")
        against = [f"{peer[-1][0] / seconds:.1f}×", reached if len(peer) > 1 else None] if peer else [None, None]
        table.append([f"`{data}`", f"`{engine}`", program, f"{seconds:.0f} s", accuracy, *against])
    print_table(["data", "engine", "program", "time", "accuracy", "speed-up", "the peer first gets there"], table)


def _draw(curves: Curves) -> None:
    names, figure = list(dict.fromkeys(data for data, _, _ in curves)), Figure((9, 3.8), layout="constrained")
    styles = {
        FAST: ("concord-fast, wrong labels", "#0072b2", "*", 14),
        "concord": ("concord, wrong labels", "#009e73", "o", 3),
        PEER: ("usual FedAvg, right labels", "#666666", "s", 3),
    }
    for axes, data in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        for program, (label, colour, marker, size) in styles.items():
            if curve := curves.get((data, program, "local")):
                seconds, accuracy = zip(*curve, strict=True)
                axes.plot(seconds, [100 * a for a in accuracy], color=colour, marker=marker, ms=size, label=label)
        axes.set(title=data, xlabel="seconds since the command began", ylabel="test accuracy, %", xlim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(FIGURE, dpi=110)


def main() -> None:
    """Run what is not yet recorded, print the table and draw the figure."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments.add_argument("--engines", nargs="*", default=["local", "nvflare"])
    arguments.add_argument("--data-sets", nargs="*", default=["octdl", "kermany"])
    arguments.add_argument("--results", type=Path, help="a folder for another machine's race.jsonl; no figure is drawn")
    given = arguments.parse_args()
    work, results = given.work.absolute(), str((given.results or RESULTS).absolute() / "race")
    work.mkdir(parents=True, exist_ok=True)

    def measure(data: str, program: str, engine: str, device: str) -> dict[str, Any]:
        federation = _federation(given.data / data, work, 0 if program == PEER else 0.4)
        with tempfile.TemporaryDirectory(prefix="case-", dir=work, ignore_cleanup_errors=True) as scratch:
            if program == PEER:
                curve = _peer(federation, Path(scratch), engine, device)
            else:
                curve = _ours(federation, Path(scratch), program, engine, device)
        return {"curve": [[round(seconds, 1), round(accuracy, 4)] for seconds, accuracy in curve]}

    for data in given.data_sets:
        for program, engine in (pair for pair in PROGRAMS if pair[1] in given.engines):
            measure_once(results, {"data": data, "program": program, "engine": engine, "device": given.device}, measure)
    rows = [row for row in recorded(results) if row["case"]["device"] == given.device]
    curves = {(row["case"]["data"], row["case"]["program"], row["case"]["engine"]): row["curve"] for row in rows}
    _print_table(curves)
    if not given.results:
        _draw(curves)


if __name__ == "__main__":
    main()
