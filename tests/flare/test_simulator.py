import json
import os
import secrets
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from nvflare.recipe import PocEnv, SimEnv

import octfl
from octfl.flare.processes import marked_environment, stop_marked
from tests.support import OCTFL, ROOT, TINY, lay_out, lines

pytestmark = pytest.mark.nvflare


def edits(run, site):
    entries = octfl.audit_entries(run / "sites" / site)
    return [(e["round"], e["action"], e["file"], e["new"], e["scores"], e["model"]) for e in entries if e["scan"]]


def test_a_simulation_killed_on_nvflare_and_resumed_equals_an_unbroken_local_one(federation, tmp_path):
    settings = TINY | {"rounds": 5, "stage1_epochs": 2}
    local, flare = tmp_path / "local", tmp_path / "sur NVFlare é"
    expected = octfl.simulate(federation, out=local, method="oct-fedsir", engine="local", **settings)

    command = [OCTFL, "simulate", federation, "--method", "oct-fedsir", "--out", flare]
    with subprocess.Popen(
        [*command, *(f"--set={k}={v}" for k, v in settings.items())], stderr=subprocess.PIPE
    ) as first:
        next(line for line in first.stderr if line.startswith(b"Round 2 "))
        children = psutil.Process(first.pid).children(recursive=True)
        os.kill(first.pid, signal.SIGKILL)
    give_up = time.monotonic() + 60
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < give_up, "the simulator outlived the command"
        time.sleep(0.2)
    assert len(children) > 3
    assert len(lines(flare / "metrics.jsonl")) < 5
    subprocess.run([*command, "--resume"], check=True)

    summary = json.loads((flare / "summary.json").read_text())
    assert (summary["engine"], summary["sites"], summary["test"]) == ("nvflare", expected["sites"], expected["test"])
    assert (flare / "model/model.safetensors").read_bytes() == (local / "model/model.safetensors").read_bytes()
    assert all(edits(flare, site) == edits(local, site) for site in summary["sites"])
    assert summary["truth"]["corrected"] > 0
    assert "wrong labels corrected" in (flare / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def two_sites(phantoms, tmp_path, monkeypatch):
    """A small federation folder. Whatever NVFlare's own tools start in the test is marked, and stopped after it."""
    mark = secrets.token_hex(8)
    for name, value in marked_environment(mark, Path(sys.executable)).items():
        monkeypatch.setenv(name, value)
    yield lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 12, "NORMAL": 12} for site in ("north", "south")})
    stop_marked(mark, grace=0)


def test_the_stock_simulator_is_told_of_too_few_threads_and_a_recipe_runs_in_its_workspace(two_sites, tmp_path, cli):
    workspace = tmp_path / "label-check"
    printed = cli("simulator", "init", two_sites, "--workspace", workspace).out
    assert printed.endswith(f"nvflare simulator JOB -w {workspace} -c north,south -t 2\n")
    results = workspace / "server/simulate_job/run"

    subprocess.run(
        ["nvflare", "simulator", ROOT / "jobs/label-check", "-w", workspace, "-c", "north,south"], check=False
    )
    assert "Give it -t 2" in (results / "failure.json").read_text()

    octfl.OctflRecipe("label-check").run(SimEnv(clients=["north", "south"], workspace_root=str(tmp_path)))
    assert sorted(json.loads((results / "summary.json").read_text())["sites"]) == ["north", "south"]
    assert octfl.verify_audit(workspace / "north/state", heads=results / "audit-heads.jsonl").heads


def test_a_recipe_runs_in_nvflares_poc_with_every_site(two_sites, tmp_path, monkeypatch):
    monkeypatch.setenv("NVFLARE_POC_WORKSPACE", str(tmp_path / "poc"))
    environment = PocEnv(num_clients=2)

    job = octfl.OctflRecipe("label-check", federation=two_sites).run(environment).get_job_id()

    results = Path(environment.get_job_result(job, timeout=600), "workspace/run")
    summary = json.loads((results / "summary.json").read_text())
    assert (sorted(summary["sites"]), summary["missing"]) == (["north", "south"], [])
    assert octfl.verify_audit(tmp_path / "poc/poc/prod_00/north/state", heads=results / "audit-heads.jsonl").heads
