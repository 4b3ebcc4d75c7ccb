import json
import os
import signal
import subprocess
import time

import psutil
import pytest

import octfl
from tests.support import OCTFL, TINY, lines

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
