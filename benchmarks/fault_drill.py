"""Kill the real processes of a POC federation at seeded moments of one run, and check what the run leaves.

The drill restarts what it has killed, as a service manager would, and gives no command but `job resume` after it has
killed the server. It signals only processes that its own `poc_up` started.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import psutil

import octfl
from benchmarks.support.results import Case, Row, print_table
from octfl.data.phantoms import write_phantoms
from octfl.flare.poc import SERVER, start_participant
from octfl.flare.processes import marked_processes

SEEDS = (4,)
ROUNDS = 30
SITES = ["site-1", "site-2", "site-3", "site-4"]
SETTINGS: dict[str, Any] = {
    "backbone": "squeezenet1_1",
    "weights": "none",
    "frozen_stages": 0,
    "image_size": 32,
    "threads": 1,
    "check_backbone": "resnet18-lite",
    "evaluate_every": 10,
}
KINDS = {
    "site": 6,
    "silent site": 2,
    "site's main process": 2,
    "job process": 5,
    "two sites": 2,
    "server's main process": 1,
    "server": 2,
}
"""What is killed, and how often in 20 faults. Two of four sites leave too few for a round. A silent site leaves its
connection open, as after a power cut."""
_PATIENCE_SECONDS = 1800


@dataclass
class Fault:
    """A kill `delay` seconds after a site has entered `round`. With `on_edit`, as that site's edits reach its log."""

    round: int
    kind: str
    sites: list[str]
    delay: float
    on_edit: bool = False


def victims(kind: str, sites: list[str]) -> list[str]:
    """The participants that a fault hits."""
    return [SERVER] if kind.startswith("server") else sites


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed in seeds:
        yield {"seed": seed}


def plan(seed: int, noisy_site: str) -> list[Fault]:
    """The faults, in order. The first two fall in the label check, and each of the others in a round of its own."""
    rng = Random(seed)
    kinds = list(Counter(KINDS).elements())[1:-1]  # less the two in the check
    rng.shuffle(kinds)
    rounds = sorted(rng.sample(range(1, ROUNDS), len(kinds)))
    later = [
        Fault(number, kind, rng.sample(SITES, 2 if kind == "two sites" else 1), rng.uniform(0, 1))
        for number, kind in zip(rounds, kinds, strict=True)
    ]
    server_in_check = Fault(0, "server", [rng.choice(SITES)], rng.uniform(1, 4))
    site_in_check = Fault(0, "site", [noisy_site], 0, on_edit=True)
    return [server_in_check, site_in_check, *later]


def wait_for(condition: Callable[[], object], pause: float) -> None:
    """Poll for up to half an hour."""
    give_up = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > give_up:
            raise SystemExit("The drill waited in vain. See run.log in the run's folder on the server.")
        time.sleep(pause)


def processes_of(mark: str, participant: str) -> list[psutil.Process]:
    """A participant's main process, then its jobs'. One that has been suspended is left out."""
    own = []
    for process in marked_processes(mark):
        with suppress(psutil.Error):
            named = any(part.rstrip("/").endswith(f"kits/{participant}") for part in process.cmdline())
            if named and process.status() != psutil.STATUS_STOPPED:
                own.append((process.create_time(), process))
    return [process for _, process in sorted(own, key=lambda pair: pair[0])]


def kill(processes: list[psutil.Process]) -> None:
    """End processes with no warning."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:  # NVFlare's job process takes a parent that nobody has waited for as alive
        with suppress(ChildProcessError):
            os.waitpid(process.pid, 0)


def hit(mark: str, participant: str, kind: str) -> bool:
    """Do a fault to a participant of the federation with that mark. Returns whether it was running a job."""
    found = processes_of(mark, participant)
    main = found[:1]
    jobs = found[1:]
    if kind == "silent site":
        for process in main:
            process.suspend()  # until `poc_down`
    if kind in ("job process", "silent site"):
        kill(jobs)
    elif kind.endswith("main process"):
        kill(main)
    else:
        kill(found)
    return bool(jobs)


def findings(states: Path) -> list[tuple[Any, ...]]:
    """What the method did to the labels, at all sites."""
    return [
        (site, entry["round"], entry["file"], entry["action"], entry["old"], entry["new"])
        for site in SITES
        for entry in octfl.audit_entries(states / site)
        if entry["scores"]
    ]


class Drill:
    """One run under faults, in a POC workspace that is up.

    Attributes:
        struck: Each fault that found its victims running a job, with the round that was in progress.
        snapshots: The whole lines of each site's log at each kill, which must stay in that log.
    """

    def __init__(self, workspace: Path, job: Path) -> None:
        self._workspace = workspace
        self._kit = workspace / "admin"
        self._mark = json.loads((workspace / "poc.json").read_text())["mark"]
        self._job_id = octfl.submit_job(job, kit=self._kit).job_id
        self.run = workspace / "server/runs" / self._job_id
        self.states = workspace / "sites"
        self.struck: list[tuple[Fault, int]] = []
        self.snapshots: list[tuple[str, bytes]] = []

    def log(self, site: str) -> bytes:
        """A site's audit log as it is now."""
        path = self.states / site / "audit.jsonl"
        return path.read_bytes() if path.exists() else b""

    def _round_entered(self, site: str) -> int:
        rounds = (self.states / site / "runs" / self._job_id).glob("round-*.safetensors")
        return max((int(path.stem.removeprefix("round-")) for path in rounds), default=-1)

    def _finished(self) -> bool:
        return (self.run / "summary.json").exists()

    def _resume(self) -> bool:
        with suppress(octfl.RunError):  # the server has yet to start
            return bool(octfl.resume_job(self._job_id, kit=self._kit))
        return False

    def strike(self, fault: Fault) -> None:
        """Wait for the fault's moment, kill, and restart what a service manager would."""
        names = victims(fault.kind, fault.sites)
        wait_for(lambda: self._round_entered(fault.sites[0]) >= fault.round or self._finished(), 0.05)
        # A site may have entered the round before the last kill, and not be running its job again yet.
        wait_for(lambda: all(processes_of(self._mark, name)[1:] for name in names) or self._finished(), 0.05)
        if fault.on_edit:
            wait_for(lambda: b'"action":"edit"' in self.log(fault.sites[0]), 0.005)
        time.sleep(fault.delay)
        if self._finished():
            return
        saved_rounds = (self.run / "metrics.jsonl").read_text().count("\n")
        had_jobs = [hit(self._mark, name, fault.kind) for name in names]
        if all(had_jobs):
            self.struck.append((fault, saved_rounds + 1 if fault.round else saved_rounds))
        for site in SITES:
            log = self.log(site)
            self.snapshots.append((site, log[: log.rfind(b"\n") + 1]))
        if fault.kind != "job process":
            for name in names:
                start_participant(self._workspace, name)
        if names == [SERVER]:
            wait_for(self._resume, 1)

    def finish(self) -> dict[str, Any]:
        """Wait for the run's end, and return its summary."""
        wait_for(self._finished, 1)
        return octfl.resume_job(self._job_id, kit=self._kit, wait=True).summary or {}

    def rounds_to_return(self, missing: list[dict[str, Any]]) -> list[int]:
        """For each kill of a site, count the rounds that the site missed before it was killed again."""
        kills = [(name, number) for fault, number in self.struck for name in victims(fault.kind, fault.sites)]
        missed = Counter[tuple[str, int]]()
        for absence in missing:
            earlier = [
                (name, number) for name, number in kills if name == absence["site"] and number <= absence["round"]
            ]
            if not earlier:
                raise SystemExit("A site missed a round before it had been killed. See run.log in the run's folder.")
            missed[max(earlier)] += 1
        return [missed[name, number] for name, number in kills if name != SERVER]


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    """Run the drill, and compare its logs with those of a label check that nothing disturbed."""
    federation = scratch / "fed"
    write_phantoms(scratch / "phantoms", 40, seed=0)
    octfl.split_data(scratch / "phantoms", out=federation, sites=4, alpha=100, noisy_share=1 / 4, rate=0.5)
    job = octfl.export_job(out=scratch / "job", method="concord", rounds=ROUNDS, **SETTINGS)
    undisturbed = octfl.simulate(
        federation, out=scratch / "run", engine="local", method="concord", rounds=1, **SETTINGS
    )
    (noisy_site,) = undisturbed["truth"]["noisy_sites"]

    octfl.poc_up(federation, workspace=scratch / "poc")
    try:
        drill = Drill(scratch / "poc", job)
        for fault in plan(case["seed"], noisy_site):
            drill.strike(fault)
        summary = drill.finish()
    finally:
        octfl.poc_down(workspace=scratch / "poc")

    for site in SITES:
        octfl.verify_audit(drill.states / site, heads=drill.run / "audit-heads.jsonl")
    made = findings(drill.states)
    expected = findings(scratch / "run/sites")
    return {
        "faults": Counter(fault.kind for fault, _ in drill.struck),
        "rounds_completed": summary["rounds_completed"],
        "masked": summary["privacy"]["secure_aggregation"],
        "rounds_to_return": drill.rounds_to_return(summary["missing"]),
        "logs_cut": sum(not drill.log(site).startswith(snapshot) for site, snapshot in drill.snapshots),
        "entries": len(made),
        "lost": len(set(expected) - set(made)),
        "doubled": len(made) - len({finding[:3] for finding in made}),
        "as_unbroken": made == expected,
    }


def report(rows: list[Row]) -> None:
    keys = ("masked", "rounds_completed", "entries", "lost", "doubled", "logs_cut", "as_unbroken")
    lines = [
        [row["case"]["seed"], sum(row["faults"].values()), *(row[key] for key in keys), max(row["rounds_to_return"])]
        for row in rows
    ]
    print_table(["seed", "kills", *keys, "most rounds missed for one kill"], lines)
