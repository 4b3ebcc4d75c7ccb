"""A private run over real kits on loopback, masked under signed keys, whose sites and server are killed."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from filelock import FileLock
from huggingface_hub.constants import HF_HOME

import octfl
from benchmarks.fault_drill import hit
from octfl.data.phantoms import CLASSES
from octfl.federation.privacy.budget import read_spending
from octfl.flare.poc import SERVER, start_participant
from octfl.flare.processes import marked_environment, marked_processes
from tests.flare.waiting import wait_for
from tests.support import fingerprint, lay_out

pytestmark = pytest.mark.nvflare
SITES = ["a", "b", "c"]
PRIVATE = {"epsilon": 8, "classes": list(CLASSES), "check_backbone": "resnet18-lite", "device": "cpu"}


@pytest.fixture
def poc(phantoms, tmp_path, monkeypatch):
    """Three sites and a server, which must leave no process, and nothing of NVFlare's in the home folder."""
    fed = lay_out(phantoms, tmp_path / "fed", {site: dict.fromkeys(CLASSES, 4) for site in SITES})
    home, root = tmp_path / "home", tmp_path / "poc-é"
    home.mkdir()
    monkeypatch.setenv("HF_HOME", HF_HOME)  # else the weights would be downloaded again
    monkeypatch.setenv("HOME", str(home))
    kit = octfl.poc_up(fed, workspace=root)
    try:
        mark = json.loads((root / "poc.json").read_text())["mark"]
        yield SimpleNamespace(root=root, kit=kit, mark=mark)
    finally:
        octfl.poc_down(workspace=root)
    assert not marked_processes(mark)
    assert not [name for name in home.iterdir() if "nvflare" in name.name]


def test_a_run_outlives_a_site_and_the_server_and_draws_and_pays_for_its_noise_once(poc, tmp_path, cli):
    job = octfl.export_job(out=tmp_path / "job", method="concord-fast", keep_messages=True, **PRIVATE)
    first = octfl.submit_job(job, kit=poc.kit).job_id
    waiter = subprocess.Popen(
        [sys.executable, "-m", "octfl", "job", "resume", first, "--kit", poc.kit, "--wait"],
        env=marked_environment(poc.mark, Path(sys.executable)),
        stderr=subprocess.PIPE,
        text=True,
    )
    at_b = poc.root / "sites/b/runs" / first

    def held_after(step):
        """Let site b send that step's gradient, and keep it from going on for the length of a block."""
        wait_for((at_b / f"private/sum_gradients-{step}.safetensors").exists)
        return FileLock(at_b / "lock")

    with held_after(0):
        sockets = [c for process in marked_processes(poc.mark) for c in process.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert hit(poc.mark, "b", "site")
    drawn = fingerprint(at_b / "private")
    wait_for(lambda: octfl.job_status(first, kit=poc.kit).connected == ["a", "c"])
    status = cli("job", "status", first, "--kit", poc.kit).out
    assert ("is running before training" in status, "it is not connected to the server" in status) == (True, True)
    start_participant(poc.root, "b")

    with held_after(len(list(at_b.glob("private/sum_gradients-*")))):
        assert hit(poc.mark, SERVER, "server's main process")
    start_participant(poc.root, SERVER)
    told = waiter.communicate(timeout=600)[1]
    assert (waiter.returncode, f"run 'octfl job resume {first}'" in told, "Traceback" in told) == (1, True, False)
    assert octfl.job_status(first, kit=poc.kit).state == "stopped"
    assert cli("job", "resume", first, "--kit", poc.kit, "--out", tmp_path / "run").status == 0
    assert octfl.job_status(first, kit=poc.kit).state == "finished"

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["run"], sorted(summary["sites"]), summary["missing"]) == (first, SITES, [])
    assert (summary["privacy"]["secure_aggregation"], summary["privacy"]["epsilon"]) == (True, 8)
    assert drawn.items() < fingerprint(at_b / "private").items()
    assert "The run was interrupted once" in (tmp_path / "run/report.html").read_text()
    for state in (poc.root / "sites").iterdir():
        assert octfl.verify_audit(state, heads=tmp_path / "run/audit-heads.jsonl").heads
        assert b"BEGIN CERTIFICATE" in min(state.glob("outbox/*/*-hello.safetensors")).read_bytes()
        assert len(read_spending(state).sigmas) == 1
