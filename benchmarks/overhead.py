"""What the engines add to `concord-fast` on OCTDL, as ratios within one case."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import octfl
from benchmarks.support.commands import run_module
from benchmarks.support.federations import four_sites
from benchmarks.support.results import Case, Row, print_table
from benchmarks.support.usage import usage
from octfl.data.cache.store import user_cache
from octfl.data.records import BAND
from octfl.models.trunks import DINOV2, new_trunk
from octfl.training.device import choose_compute, on_all_cores

SEEDS = (4,)
_BATCH = 16
_RATIOS = {"cold": [("nvflare", "local"), ("local", "network")], "cached": [("poc", "local")]}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed in seeds:
        for cache in _RATIOS:
            yield {"cache": cache, "seed": seed}


def _bare_network(scans: int) -> Row:
    """Pass that many images through the trunk in float32, on all cores. Its cost does not depend on their pixels."""
    network = choose_compute("cpu").place(new_trunk(DINOV2))
    batches = torch.rand(scans, 1, *BAND.shape).split(_BATCH)
    with on_all_cores(), torch.inference_mode():
        network(batches[0])
        with usage() as used:
            for batch in batches:
                network(batch)
    return used


def _command(words: list[str], scratch: Path, cache: Path) -> Row:
    shutil.rmtree(scratch / "run", ignore_errors=True)
    with usage() as used:
        run_module(["octfl", *words, "--out=run"], scratch, cache)
    return used


def _simulation(engine: str, scratch: Path, cache: Path) -> Row:
    return _command(["simulate", "fed", "--method=concord-fast", f"--engine={engine}"], scratch, cache)


def _job_on_running_federation(scratch: Path) -> Row:
    """Time a job from its submission until its results are downloaded."""
    job = octfl.export_job(out=scratch / "job", method="concord-fast", device="cpu")
    kit = octfl.poc_up(scratch / "fed", workspace=scratch / "poc")
    try:
        return _command(["job", "submit", str(job), f"--kit={kit}"], scratch, user_cache())
    finally:
        octfl.poc_down(workspace=scratch / "poc")


def measure(case: Case, data: Path, scratch: Path) -> Row:
    federation = four_sites(data / "octdl", scratch, case["seed"], rate=0.4)
    if case["cache"] == "cold":
        return {
            "network": _bare_network(len(list(federation.rglob("*.jp*g")))),
            "local": _simulation("local", scratch, scratch / "local-cache"),
            "nvflare": _simulation("nvflare", scratch, scratch / "nvflare-cache"),
        }
    _simulation("local", scratch, user_cache())  # fills the cache
    return {"local": _simulation("local", scratch, user_cache()), "poc": _job_on_running_federation(scratch)}


def _ratio(first: Row, second: Row, key: str) -> str:
    return f"{first[key]:.0f} s / {second[key]:.0f} s = {first[key] / second[key]:.2f}"


def report(rows: list[Row]) -> None:
    lines = []
    for row in rows:
        for first, second in _RATIOS[row["case"]["cache"]]:
            ratios = [_ratio(row[first], row[second], key) for key in ("seconds", "cpu_seconds")]
            load = max(row[first]["other_cores"], row[second]["other_cores"])
            lines.append([row["case"]["cache"], f"{first} / {second}", *ratios, load])
    print_table(["cache", "ratio", "time", "processor time", "cores busy with other work"], lines)
