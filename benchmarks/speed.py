"""`fedavg` on the local engine against the usual script: whole commands, from a cold cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import octfl
from benchmarks.common import OCTFL, measure_once, parser, print_table, recorded


def main() -> None:
    """Race both networks, and print the table."""
    arguments = parser(__doc__, data=True).parse_args()
    federation = arguments.work / "speed"
    if not federation.exists():
        octfl.split_data(arguments.data, out=federation, noisy_share=0)

    def measure(program: str, backbone: str, rounds: int) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
            command = [sys.executable, str(Path(__file__).with_name("usual_script.py")), "--backbone", backbone]
            if program == "octfl":
                settings = [f"backbone={backbone}", "weights=none", "prepare=paper", "image_size=128", "batch_size=32"]
                command = [OCTFL, "simulate", "--method", "fedavg", "--engine", "local", "--out", f"{scratch}/run"]
                command += [f"--set={setting}" for setting in (*settings, "learning_rate=3e-4")]
            began = time.monotonic()
            done = subprocess.run(
                [*command, str(federation), "--rounds", str(rounds)],
                env=os.environ | {"OCTFL_CACHE": f"{scratch}/cache", "CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.PIPE,
                check=True,
            )
            seconds, summary = time.monotonic() - began, Path(scratch, "run/summary.json")
            accuracy = (
                json.loads(summary.read_text())["test"]["accuracy"]
                if program == "octfl"
                else float(done.stdout.split()[-1])
            )
            return {"seconds": round(seconds, 1), "accuracy": accuracy}

    rows: list[list[object]] = []
    for backbone, rounds in (("squeezenet1_1", 10), ("resnet18-lite", 2)):
        for program in ("octfl", "usual"):
            measure_once("speed", {"program": program, "backbone": backbone, "rounds": rounds}, measure)
        seconds = {r["case"]["program"]: r["seconds"] for r in recorded("speed") if r["case"]["backbone"] == backbone}
        rows.append(
            [
                backbone,
                rounds,
                f"{seconds['usual']:.0f} s",
                f"{seconds['octfl']:.0f} s",
                f"{seconds['usual'] / seconds['octfl']:.2f}×",
            ]
        )
    print_table(["network", "rounds", "usual script", "octfl", "speed-up"], rows)


if __name__ == "__main__":
    main()
