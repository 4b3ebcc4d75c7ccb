"""FedAvg by octfl against FedAvg as it is usually written: whole commands, from a cold cache.

Every program has the same network, starting weights, scans, batch and rounds, and scores the test set each round.
A case that fails is reported and passed over. Rows from any number of machines can share the results file.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
import traceback
from collections import defaultdict
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from statistics import mean
from typing import Any

import torch

import octfl
from benchmarks import usual_script
from benchmarks.common import RESULTS, measure_once, parser, print_table, recorded
from benchmarks.speed_weights import SEED, distil, write_usual_start
from benchmarks.timing import run_timed
from octfl.cli.common import pairs
from octfl.experiments.grid.hardware import machine
from octfl.models.trunks import RESNET
from octfl.storage.files import usable_cores
from octfl.training.device import choose_compute

PROGRAMS = {
    "octfl-local": "octfl on the local engine",
    "usual-bare": "the usual script",
    "octfl-nvflare": "octfl on NVFlare's simulator",
    "usual-nvflare": "stock NVFlare with the usual client",
    "passes": "the share of octfl's round outside forward and backward passes",
    "stage-two": "OCT-FedSIR's rounds with 60% of the sites noisy, to set against octfl-local's",
}
BACKBONES = ["squeezenet1_1", "resnet18-lite"]
_ROUNDS_WITH_TIMED_PASSES = 4


def _arguments() -> argparse.Namespace:
    options = parser(__doc__, data=True)
    add = options.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--backbones", nargs="+", choices=BACKBONES, default=BACKBONES)
    described = "; ".join(f"{name}: {text}" for name, text in PROGRAMS.items()).replace("%", "%%")
    add("--programs", nargs="*", choices=list(PROGRAMS), default=list(PROGRAMS), help=described)
    add("--rounds", type=int, default=10)
    add("--sites", type=int, default=5)
    add("--scans", type=int, help="use only this many")
    add("--weights", action="append", metavar="BACKBONE=FILE", help="or =imagenet (the default), =distilled or =none")
    add("--distil-epochs", type=int, default=20)
    add("--workers", type=int, help="of each of the usual script's loaders; unset: its share of the cores, up to 8")
    add("--timeout", type=float, default=1800, help="seconds after which a case has failed")
    add("--results", type=Path, default=RESULTS, help="the folder of speed.jsonl")
    return options.parse_args()


def _printed(label: str, output: str) -> float:
    return round(float(re.findall(rf"^{label} (\S+)$", output, re.MULTILINE)[-1]), 4)


def _mean_seconds(rounds: list[dict[str, Any]]) -> float | None:
    return round(mean(line["seconds"] for line in rounds), 3) if rounds else None


class Race:
    """The scans, weights and device that every program gets."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._compute = arguments, choose_compute(arguments.device)
        files = sorted(path for path in arguments.data.glob("*/*") if path.is_file())
        count = min(arguments.scans or len(files), len(files))
        self._files = [files[i * len(files) // count] for i in range(count)]
        self._work = arguments.work.absolute() / f"speed-{count}-scans-{arguments.sites}-sites"
        self._sources: dict[str, str] = defaultdict(lambda: "imagenet", pairs(arguments.weights, "--weights"))
        self._started: set[str] = set()

    def case(self, program: str, backbone: str) -> dict[str, Any]:
        """What tells one row of the results from another."""
        on_gpu = self._arguments.device == "cuda"
        return {
            "program": program,
            "backbone": backbone,
            "weights": Path(self._sources[backbone]).name,
            "rounds": self._arguments.rounds,
            "scans": len(self._files),
            "sites": self._arguments.sites,
            "machine": machine(),
            "gpu": torch.cuda.get_device_name() if on_gpu else None,
            "native_bf16": self._compute.autocast_type == torch.bfloat16,
        }

    def _federation(self, rate: float = 0) -> Path:
        """The same split, whatever the noisy sites' `rate` of wrong labels."""
        scans, federation = self._work / "scans", self._work / f"noise-{rate}"
        if not federation.exists():
            for file in self._files:
                (scans / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, scans / file.parent.name / file.name)
            octfl.split_data(scans, out=federation, sites=self._arguments.sites, noise="symmetric", rate=rate)
        return federation

    def _weights(self, backbone: str) -> str:
        """The value of octfl's `weights` setting."""
        source, epochs = self._sources[backbone], self._arguments.distil_epochs
        if source == "distilled":
            path = self._work / f"{backbone}-distilled-{epochs}.safetensors"
            if not path.exists():
                distil(path, backbone, self._sources[RESNET], self._federation(), self._compute, epochs)
            return str(path)
        return source if source in ("imagenet", "none") else str(Path(source).absolute())

    def _usual(self, module: str, backbone: str, side_by_side: int) -> list[str]:
        arguments = self._arguments
        workers = min(usable_cores() // side_by_side, 8) if arguments.workers is None else arguments.workers
        options = {"backbone": backbone, "weights": self._work / f"{backbone}.pt", "workers": workers}
        options |= {"rounds": arguments.rounds, "device": arguments.device}
        return [module, str(self._federation()), *(f"--{name}={value}" for name, value in options.items())]

    def _octfl(self, backbone: str, method: str, engine: str, rate: float = 0, **changes: object) -> list[str]:
        settings = {
            "backbone": backbone,
            "weights": self._weights(backbone),
            "classes": ",".join(usual_script.class_names(self._federation())),
            "prepare": "paper",
            "augment": "flip",
            "image_size": usual_script.IMAGE_SIZE,
            "batch_size": usual_script.BATCH_SIZE,
            "learning_rate": usual_script.LEARNING_RATE,
            "weight_decay": usual_script.WEIGHT_DECAY,
            "rounds": self._arguments.rounds,
            "device": self._arguments.device,
            "seed": SEED,
        }
        command = ["simulate", str(self._federation(rate)), f"--method={method}", f"--engine={engine}", "--out=run"]
        return [*command, *(f"--set={name}={value}" for name, value in (settings | changes).items())]

    def _command(self, program: str, backbone: str) -> list[str]:
        """What follows `python -m`."""
        if program == "usual-bare":
            return self._usual("benchmarks.usual_script", backbone, 1)
        if program == "usual-nvflare":
            return self._usual("benchmarks.usual_job", backbone, self._arguments.sites)
        if program == "passes":
            rounds = min(self._arguments.rounds + 1, _ROUNDS_WITH_TIMED_PASSES)
            one_by_one = self._octfl(backbone, "fedavg", "local", rounds=rounds, threads=usable_cores())
            return ["benchmarks.timed_passes", *one_by_one]
        if program == "stage-two":
            return ["octfl", *self._octfl(backbone, "oct-fedsir", "local", 0.6, check_weights=self._weights(RESNET))]
        return ["octfl", *self._octfl(backbone, "fedavg", program.removeprefix("octfl-"))]

    def measure(self, program: str, backbone: str, native_bf16: bool, **_: object) -> dict[str, Any]:
        """Run one case. Round times leave out the first round, which warms up, unless it is the only one."""
        if backbone not in self._started:
            federation, start = self._federation(), self._work / f"{backbone}.pt"
            write_usual_start(start, backbone, self._weights(backbone), federation, self._compute)
            self._started.add(backbone)
        with tempfile.TemporaryDirectory(prefix="case-", dir=self._work, ignore_cleanup_errors=True) as scratch:
            seconds, output = run_timed(
                self._command(program, backbone), Path(scratch), self._arguments.device, self._arguments.timeout
            )
            usual = program.startswith("usual")
            row: dict[str, Any] = {"seconds": round(seconds, 1), "bf16": native_bf16 and not usual}
            if usual:
                return row | {"accuracy": _printed("test accuracy", output)}
            summary = json.loads(Path(scratch, "run/summary.json").read_text())
            rounds = [json.loads(line) for line in Path(scratch, "run/metrics.jsonl").read_text().splitlines()]
        rounds = rounds[1:] or rounds
        row |= {"accuracy": round(summary["test"]["accuracy"], 4), "round_seconds": _mean_seconds(rounds)}
        if program == "passes":
            row["outside_passes"] = _printed("outside passes", output)
        if program == "stage-two":
            row["plain_round_seconds"] = _mean_seconds([line for line in rounds if "relabelled" not in line])
            row["flagged_sites"] = sum(site["flagged"] for site in summary["sites"].values())
        return row


def _ratio(above: float | None, below: float | None) -> str | None:
    return f"{above / below:.2f}×" if above and below else None


def _print_tables(rows: list[dict[str, Any]]) -> None:
    """For each machine and size: the races, and then what octfl's rounds cost."""
    found: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for row in rows:
        case = row["case"]
        title = (
            f"{case['gpu'] or 'CPU'} {'with' if case['native_bf16'] else 'without'} native bf16 ({case['machine']}): "
            f"{case['scans']} scans, {case['sites']} sites, {case['rounds']} rounds"
        )
        found[title][f"{case['backbone']} from {case['weights']}"][case["program"]] = row
    for title, networks in found.items():
        races: list[list[object]] = []
        costs: list[list[object]] = []
        for network, ran in networks.items():
            for engine, peer in (("nvflare", "nvflare"), ("local", "bare")):
                sides = ran[f"usual-{peer}"], ran[f"octfl-{engine}"]
                times = [f"{side['seconds']:.0f} s" if side else None for side in sides]
                faster = _ratio(*(side.get("seconds") for side in sides))
                races.append([network, engine, *times, faster, *(side.get("accuracy") for side in sides)])
            fedavg, sir = ran["octfl-local"].get("round_seconds"), ran["stage-two"]
            base = fedavg if sir.get("flagged_sites") else None  # without a noisy site, Stage II has nothing to do
            dearer = [_ratio(sir.get(key), base) for key in ("plain_round_seconds", "round_seconds")]
            outside = ran["passes"].get("outside_passes")
            costs.append([network, fedavg and f"{fedavg:.2f} s", outside, *dearer, sir.get("flagged_sites")])
        print(title, end="\n\n")
        print_table(["network", "engine", "usual", "octfl", "speed-up", "usual accuracy", "octfl accuracy"], races)
        print_table(
            ["network", "FedAvg round", "outside passes", "Stage II round", "with relabeling", "flagged sites"], costs
        )


def main() -> None:
    """Measure the cases that the results lack, and print every machine's tables."""
    arguments = _arguments()
    race, results, failed = Race(arguments), str(arguments.results.absolute() / "speed"), []
    for module in ("octfl.experiments.simulation.launch", "octfl.flare.simulator_main", "benchmarks.usual_job"):
        with suppress(ImportError):
            import_module(module)  # else whichever program came first would pay for reading and compiling it
    for backbone in arguments.backbones:
        for program in arguments.programs:
            try:
                measure_once(results, race.case(program, backbone), race.measure)
            except Exception:
                traceback.print_exc(limit=-2, chain=False)
                failed.append(f"{program} with {backbone}")
    _print_tables(recorded(results))
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
