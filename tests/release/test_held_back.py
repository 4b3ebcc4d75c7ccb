"""The releases stored no test set. `write_held_back.py` made these states with their code."""

import json
import tarfile

import pytest

import octfl
from tests.release.conftest import HERE
from tests.release.write_held_back import write_site
from tests.support import run_over_network


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_the_patients_that_a_release_held_back_stay_so_as_scans_are_added(release, tmp_path, tiny_network):
    with tarfile.open(HERE / "held-back.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    states = tmp_path / release
    before = set(json.loads((states / "held-back.json").read_text()))

    def held_back():
        return {row.file for row in octfl.export_labels(states / "a", held_back=True)}

    assert held_back() == before
    earlier = {row.file for row in octfl.export_labels(states / "a")}

    write_site(tmp_path / "fed/a", range(30))
    write_site(tmp_path / "fed/b", range(100, 120))
    run_over_network(tmp_path / "fed", tmp_path / "run", "fedavg", states=states, rounds=1, holdback=0.3)
    assert held_back() & earlier == before
    assert held_back() - earlier
