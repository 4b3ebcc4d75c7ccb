import json
import subprocess
import sys

import pytest

import octfl
from octfl.experiments.simulation import launch
from octfl.storage.files import new_folder
from tests.support import TINY

pytestmark = pytest.mark.usefixtures("tiny_network")
RUN = {"method": "fedavg", "engine": "local", "rounds": 1}


def test_a_second_run_on_one_folder_is_refused_and_the_first_finishes(federation, tmp_path, monkeypatch):
    read, refusals = launch.check_data, []

    def read_while_another_starts(*arguments):
        with pytest.raises(octfl.InputError) as refused:
            octfl.simulate(federation, out=tmp_path / "run", **RUN, **TINY)
        refusals.append(str(refused.value))
        return read(*arguments)

    monkeypatch.setattr(launch, "check_data", read_while_another_starts)
    assert octfl.simulate(federation, out=tmp_path / "run", **RUN, **TINY)["rounds_completed"] == 1
    assert ["Another run is using" in text for text in refusals] == [True]


def test_a_run_counts_as_finished_only_once_its_edits_are_scored(federation, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(launch, "score_run", interrupt)
        octfl.simulate(federation, out=tmp_path, **RUN, **TINY)
    assert not (tmp_path / "summary.json").exists()

    summary = octfl.simulate(federation, out=tmp_path, engine="local", resume=True)
    assert summary["truth"]["wrong"] > 0
    assert json.loads((tmp_path / "summary.json").read_text()) == summary
    assert "wrong labels" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_kill_during_the_first_checkpoint_does_not_block_the_same_command(federation, tmp_path):
    (tmp_path / ".checkpoint.safetensors.0a1b2c3d").write_bytes(b"half")
    (tmp_path / ".simulation.lock").touch()
    assert octfl.simulate(federation, out=tmp_path, **RUN, **TINY)["rounds_completed"] == 1


def test_what_a_killed_writer_leaves_is_in_sight_and_the_next_attempt_removes_it(tmp_path):
    killed = """import os, pathlib, sys, octfl.storage.files
with octfl.storage.files.new_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "scan.png").touch()
    os._exit(9)"""
    subprocess.run([sys.executable, "-c", killed, tmp_path / "fed"], check=False)
    assert [path.name for path in tmp_path.iterdir()] == ["fed.octfl-unfinished"]
    with new_folder(tmp_path / "fed") as folder:
        (folder / "other.png").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["fed", "other.png"]
