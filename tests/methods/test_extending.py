"""The example in docs/how-to/developer/new-method.md, installed as a package of its own."""

import re
import subprocess
import sys
import zipfile

import pytest

import octfl
from tests.support import ROOT, TINY, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")


def test_the_example_is_listed_runs_and_obeys_the_sites_policy(federation, tmp_path, monkeypatch):
    page = (ROOT / "docs/how-to/developer/new-method.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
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
