import pytest

from octfl.methods import find_method, find_settings, list_methods, method_names
from tests.support import run_over_network


@pytest.mark.parametrize("name", method_names())
def test_a_method_runs_with_the_settings_class_that_its_settings_were_checked_by(name):
    assert find_method(name).settings_type is find_settings(name)


@pytest.mark.parametrize("name", method_names())
def test_no_two_steps_of_a_method_share_the_name_that_a_site_finds_them_by(name):
    steps = set(find_method(name).steps)
    assert len({step.name for step in steps}) == len(steps)


MODULE = """
from typing import Annotated

import numpy as np

from octfl.extend import Aggregate, Method, Record, Settings, Shape, Site, State, SummedStep


class CountingSettings(Settings):
    times: int = 1


class Counted(Record):
    scans: Annotated[Aggregate, Shape(1)]


@SummedStep
def count(site: Site[CountingSettings], request: Record) -> Counted:
    scans = len(site.labels.current)
    return Counted(scans=Aggregate(count=scans, values=np.array([float(site.settings.times * scans)])))


class Counting(Method[CountingSettings, State]):
    settings_type = CountingSettings
    state_type = State
    steps = (count,)

    def round(self, state, t):
        state.note(f"{self.federation.sum(count, Record()).total.scans.values[0]:.0f} in all")
"""
DEFINITION = """
format: 2
method: counting
definition: {class: "counting_method:Counting", description: Counts the scans.}
"""


def test_one_module_and_one_file_add_a_masked_method_with_its_own_settings(
    federation, tiny_network, tmp_path, monkeypatch
):
    (tmp_path / "counting_method.py").write_text(MODULE)
    (tmp_path / "counting.yaml").write_text(DEFINITION)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("octfl.methods.shipped", lambda name: tmp_path)

    summary = run_over_network(federation, tmp_path / "run", "counting", times=2, rounds=1, min_sites=3)

    assert list_methods() == {"counting": "Counts the scans."}
    assert summary["privacy"]["secure_aggregation"] is True
    assert f"{2 * sum(site['samples'] for site in summary['sites'].values())} in all" in summary["notes"]
