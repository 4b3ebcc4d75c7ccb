"""Kill and pause the real processes of a POC federation while OCT-FedSIR runs, and check every site's log.

Each drill has fresh site state. It signals only processes that its own `poc_up` started.
"""

import json
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.data.phantoms import write_phantoms
from octfl.flare.admin import FINISHED, admin_session, connected_sites
from octfl.flare.poc import SERVER, start_participant
from octfl.flare.processes import marked_processes

DEADLINE = 15
SETTINGS: dict[str, Any] = {
    "method": "oct-fedsir",
    "rounds": 10,
    "image_size": 32,
    "stage1_epochs": 2,
    "threads": 1,
    "deadline": DEADLINE,
}
TRAINING_ROUND = 8  # labels are refreshed in rounds 3, 5, 7 and 9
DRILLS = [
    (f"kill {victim}", moment)
    for victim in ("the job process", "the site", "the server")
    for moment in ("training", "relabeling")
]
DRILLS.append(("pause the site", "training"))


def wait_for(condition: Callable[[], object], pause: float) -> None:
    """Poll for up to ten minutes."""
    give_up = time.monotonic() + 600
    while not condition():
        if time.monotonic() > give_up:
            raise SystemExit("The drill waited in vain.")
        time.sleep(pause)


def edits(state: Path) -> list[tuple[Any, ...]]:
    """What the method did to the labels."""
    return [(e["round"], e["file"], e["action"], e["old"], e["new"]) for e in octfl.audit_entries(state) if e["scores"]]


def await_moment(moment: str, state: Path, job: str) -> None:
    """Return as the site starts to train, or once its first edits are on disk but before their round is saved."""
    if moment == "training":
        wait_for((state / "runs" / job / f"round-{TRAINING_ROUND}.safetensors").exists, 0.001)
    else:
        wait_for((state / "runs" / job / "round-2.safetensors").exists, 0.01)
        size = (state / "audit.jsonl").stat().st_size
        wait_for(lambda: (state / "audit.jsonl").stat().st_size > size, 0.0005)


def processes_of(workspace: Path, participant: str) -> list[psutil.Process]:
    """A participant's own process, then its job's."""
    mark = json.loads((workspace / "poc.json").read_text())["mark"]
    own = [p for p in marked_processes(mark) if any(part.endswith(f"kits/{participant}") for part in p.cmdline())]
    return sorted(own, key=psutil.Process.create_time)


def strike(fault: str, victims: list[psutil.Process], workspace: Path, participant: str) -> None:
    """Cause the fault, then bring back what a service manager would."""
    if fault == "pause the site":
        for process in victims:
            process.suspend()
        time.sleep(DEADLINE + 3)
        for process in victims:
            process.resume()
        return
    for process in victims[1:] if fault == "kill the job process" else victims:
        process.kill()
    if fault != "kill the job process":
        start_participant(workspace, participant)


def finish(fault: str, job: str, workspace: Path, out: Path) -> tuple[bool, Path]:
    """See the run to its end. Returns whether that took a second job, and the run's folder on the server."""
    with admin_session(workspace / "admin", timeout=120) as session:
        if fault != "kill the server":  # NVFlare would call that job RUNNING for ever
            wait_for(lambda: session.get_job_meta(job)["status"].startswith(FINISHED), 1)
        wait_for(lambda: len(connected_sites(session)) == 3, 1)
    run = workspace / "server" / "runs" / job
    if resumed := not (run / "summary.json").exists():
        octfl.submit_job(octfl.export_job(out=out, resume_from=job, **SETTINGS), kit=workspace / "admin", wait=True)
    return resumed, run


def main() -> None:
    """Run the drills that are not yet recorded, and print the table."""
    work = parser(__doc__, data=False).parse_args().work.absolute() / "drill"
    shutil.rmtree(work, ignore_errors=True)
    write_phantoms(work / "phantoms", 48, seed=0)
    octfl.split_data(work / "phantoms", out=work / "fed", sites=3, alpha=100, noisy_share=1 / 3, rate=0.5)
    (noisy,) = octfl.simulate(work / "fed", out=work / "unbroken", engine="local", **SETTINGS)["truth"]["noisy_sites"]
    workspace, state = work / "poc", work / "poc" / "sites" / noisy

    def drill(fault: str, during: str) -> dict[str, Any]:
        shutil.rmtree(workspace / "sites")
        job = octfl.submit_job(work / "job", kit=workspace / "admin").job_id
        participant = SERVER if fault == "kill the server" else noisy
        wait_for((state / "audit.jsonl").exists, 0.1)
        victims = processes_of(workspace, participant)
        await_moment(during, state, job)
        logged = (state / "audit.jsonl").read_bytes()
        strike(fault, victims, workspace, participant)
        resumed, run = finish(fault, job, workspace, work / f"resume-{job}")

        summary, history = json.loads((run / "summary.json").read_text()), edits(state)
        for site in summary["sites"]:
            octfl.verify_audit(workspace / "sites" / site, heads=run / "audit-heads.jsonl")
        weights = [(folder / "model/model.safetensors").read_bytes() for folder in (run, work / "unbroken")]
        return {
            "resumed": resumed,
            "rounds": summary["rounds_completed"],
            "missed": [item["round"] for item in summary["missing"]],
            "entries": len(history),
            "lost": not (state / "audit.jsonl").read_bytes().startswith(logged),
            "doubled": len(history) - len({entry[:2] for entry in history}),
            "as_unbroken": weights[0] == weights[1] and history == edits(work / "unbroken" / "sites" / noisy),
        }

    octfl.export_job(out=work / "job", **SETTINGS)
    octfl.poc_up(work / "fed", workspace=workspace)
    try:
        for fault, during in DRILLS:
            measure_once("fault-drill", {"fault": fault, "during": during}, drill)
    finally:
        with suppress(octfl.OctflError):
            octfl.poc_down(workspace=workspace)
    rows = [
        [
            *r["case"].values(),
            "resumed" if r["resumed"] else "went on",
            ", ".join(map(str, r["missed"])) or "none",
            r["entries"],
            "some" if r["lost"] else "none",
            r["doubled"] or "none",
            "yes" if r["as_unbroken"] else "no",
        ]
        for r in recorded("fault-drill")
    ]
    print_table(["fault", "during", "the run", "rounds missed", "entries", "lost", "doubled", "same as unbroken"], rows)


if __name__ == "__main__":
    main()
