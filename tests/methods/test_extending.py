"""The example in docs/how-to/developer/new-method.md."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import octfl
from tests.support import ROOT, TINY, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")


def write_example(folder):
    page = (ROOT / "docs/how-to/developer/new-method.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"`([\w./]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
def test_one_module_and_one_yaml_file_add_a_masked_method_with_its_own_setting(federation, tmp_path):
    for part in ("octfl", "app_configs"):
        shutil.copytree(ROOT / part, tmp_path / part, symlinks=True)
    write_example(tmp_path)
    command = [sys.executable, "-m", "octfl", "simulate", federation, "--method", "overrule", "--engine", "local"]
    settings = ["rounds=1", "sure=0.01", "backbone=squeezenet1_1", "weights=none", "image_size=32"]

    subprocess.run([*command, "--out", "run", *(f"--set={one}" for one in settings)], cwd=tmp_path, check=True)

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["privacy"]["secure_aggregation"] is True
    assert all(site["edits"] for site in summary["sites"].values())


def test_as_a_package_the_example_is_listed_runs_and_obeys_the_sites_policy(federation, tmp_path, monkeypatch):
    write_example(tmp_path)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    monkeypatch.syspath_prepend(tmp_path / "installed")

    assert octfl.list_methods()["overrule"].startswith("Lets the global model overrule")
    applied = octfl.simulate(
        federation, out=tmp_path / "a", method="overrule", engine="local", rounds=1, sure=0.01, **TINY
    )
    held = run_over_network(
        federation, tmp_path / "b", "overrule", site={"all": {"label_edits": "never"}}, rounds=1, sure=0.01
    )
    assert all(site["edits"] for site in applied["sites"].values())
    assert not any(site["edits"] for site in held["sites"].values())
