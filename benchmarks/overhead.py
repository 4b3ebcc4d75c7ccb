"""What the engines add to `concord-fast` on OCTDL, as ratios within one run."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import octfl
from benchmarks.support.commands import run_module, timed_environment
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, print_table
from benchmarks.support.usage import usage
from octfl.data.records import BAND
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2, new_trunk
from octfl.reporting.stored import SUMMARY
from octfl.training.device import choose_compute, on_all_cores

SEEDS = (4,)
_BATCH = 16
_TIMED_BATCHES = 24
_TIMEOUT_SECONDS = 300  # `job submit` would wait for a dead server for ever
_RATIOS = [("cold nvflare", "cold local"), ("cached poc", "cached local"), ("cold local", "network")]


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed in seeds:
        yield {"device": "cpu", "seed": seed}


def _bare_network(scans: int) -> Row:
    """The trunk's time for that many scans in float32 on all cores, scaled from some batches, since all cost alike."""
    network = choose_compute("cpu").place(new_trunk(DINOV2))
    batch = torch.rand(_BATCH, 1, *BAND.shape)
    with on_all_cores(), torch.inference_mode():
        network(batch)
        with usage() as used:
            for _ in range(_TIMED_BATCHES):
                network(batch)
    scale = scans / (_BATCH * _TIMED_BATCHES)
    return used | {key: round(used[key] * scale, 1) for key in ("seconds", "cpu_seconds")}


def _run(words: list[str], out: Path, cache: Path) -> Row:
    """Time a command that writes a run's folder."""
    used = run_module(["octfl", *words, f"--out={out}"], out.parent, cache, "cpu", _TIMEOUT_SECONDS)
    row = used | {"accuracy": json.loads((out / SUMMARY).read_bytes())["test"]["accuracy"]}
    print(out.name, row, file=sys.stderr, flush=True)  # in case a later part fails
    return row


def _simulation(engine: str, out: Path, cache: Path) -> Row:
    return _run(["simulate", "fed", "--method=concord-fast", f"--engine={engine}"], out, cache)


def _job_on_running_federation(federation: Path, out: Path, cache: Path) -> Row:
    """Time a job from its submission until its results are downloaded.

    The federation is started from this process, because `usage` counts only descendants.
    """
    workspace = out.with_name("poc")
    job = octfl.export_job(out=out.with_name("job"), method="concord-fast")
    with timed_environment(cache, "cpu"):
        kit = octfl.poc_up(federation, workspace=workspace)
    try:
        return _run(["job", "submit", str(job), f"--kit={kit}"], out, cache)
    finally:
        octfl.poc_down(workspace=workspace)


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """The cached runs use the cache that the first cold one has filled."""
    trunk_weights(DINOV2, "imagenet")  # so that no timed command downloads them
    federation = four_sites(data / "octdl", scratch, case["seed"], rate=0.4)
    scans = len(list(federation.rglob("*.jp*g")))
    cache = scratch / "cache"
    return {
        "scans": scans,
        "network": _bare_network(scans),
        "cold local": _simulation("local", scratch / "cold-local", cache),
        "cold nvflare": _simulation("nvflare", scratch / "cold-nvflare", scratch / "second-cache"),
        "cached local": _simulation("local", scratch / "cached-local", cache),
        "cached poc": _job_on_running_federation(federation, scratch / "cached-poc", cache),
    }


def _ratio(first: Row, second: Row, key: str) -> str:
    return f"{first[key]:.0f} s / {second[key]:.0f} s = {first[key] / second[key]:.2f}"


def report(rows: list[Row]) -> None:
    lines = []
    for row in rows:
        for first, second in _RATIOS:
            ratios = [_ratio(row[first], row[second], key) for key in ("seconds", "cpu_seconds")]
            load = max(row[first]["other_cores"], row[second]["other_cores"])
            lines.append([f"{first} / {second}", *ratios, load])
    print_table(["ratio", "time", "processor time", "cores busy with other work"], lines)
