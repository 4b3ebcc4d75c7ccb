"""The released code at one end of a federation, in a process of its own, and the working tree at the other."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, load_file

import octfl
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.layout import sharing_one_machine, site_folders
from octfl.federation.settings import Settings
from octfl.methods import configuration, find_method
from octfl.methods.baselines.fedavg import FedAvg
from tests.support import lines, run_over_network
from tools import release

pytestmark = pytest.mark.slow
SETTINGS = {"rounds": 2, "backbone": "squeezenet1_1", "weights": "none", "image_size": 32, "batch_size": 8}
SETTINGS |= {"device": "cpu", "threads": 1, "holdback": 0.2, "mahalanobis_head": True}


class NewerSettings(Settings):
    novelty: int = 0


@pytest.fixture
def newer_settings(monkeypatch):
    monkeypatch.setattr(FedAvg, "settings_type", NewerSettings)
    monkeypatch.setattr(configuration, "find_settings", lambda name: NewerSettings)


@pytest.fixture(scope="module")
def released_code(tmp_path_factory):
    if not release.in_clone():
        pytest.skip(f"needs the release's commit, {release.COMMIT[:7]}, which this clone lacks")
    return release.unpack(tmp_path_factory.mktemp("released-code"))


@contextmanager
def released_end(code, *arguments):
    command = [sys.executable, Path(__file__).with_name("released_end.py"), *arguments]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=release.environment(code), **streams) as process:
        try:
            with (
                Connection(os.dup(process.stdout.fileno()), writable=False) as incoming,
                Connection(os.dup(process.stdin.fileno()), readable=False) as outgoing,
            ):
                yield incoming, outgoing
        finally:
            process.kill()


@pytest.fixture(scope="module")
def released_site(released_code, fixtures, tmp_path_factory):
    """The state of site-2, and a `fault` for `run_over_network` that has the released code answer for that site."""
    folder = tmp_path_factory.mktemp("released-site")
    with released_end(released_code, "sites", fixtures / "fed", folder) as (incoming, outgoing):

        def divert(site, message, deliver):
            if site != "site-2":
                return deliver(message)
            outgoing.send_bytes(site.encode())
            outgoing.send_bytes(message)
            return incoming.recv_bytes()

        yield folder / "sites/site-2", divert


@pytest.fixture(scope="module")
def model(fixtures, tmp_path_factory):
    """The model of a run without released code."""
    run = tmp_path_factory.mktemp("all-new") / "run"
    run_over_network(fixtures / "fed", run, "fedavg", **SETTINGS)
    return (run / "model/model.safetensors").read_bytes()


def test_a_released_site_trains_under_a_coordinator_with_a_setting_that_it_lacks(
    released_site, model, newer_settings, fixtures, tmp_path
):
    (state, divert), run = released_site, tmp_path / "mixed"

    summary = run_over_network(fixtures / "fed", run, "fedavg", fault=divert, **SETTINGS)

    assert summary["missing"] == []
    mixed, new = load_file(run / "model/model.safetensors"), load(model)
    differing = {name.split(".")[0] for name in new if not np.array_equal(mixed[name], new[name])}
    assert differing <= {"head"}  # the release's gate counts scans, and so lets more of the head's directions through
    assert octfl.verify_audit(state, heads=run / "audit-heads.jsonl", labels=True).heads > 1
    assert [bool(site["score"]) for site in summary["sites"].values()] == [True, False, True]
    assert "score_site" not in (state / "messages.jsonl").read_text()


def test_new_sites_train_under_a_released_coordinator(released_code, model, fixtures, tmp_path):
    fed, run = fixtures / "fed", tmp_path / "run"
    configs = sharing_one_machine(site_folders(fed), run / "sites", tmp_path / "cache", 1)
    runtimes = {name: SiteRuntime(name, config, find_method) for name, config in configs.items()}

    with released_end(released_code, "coordinator", fed, run, "fedavg", json.dumps(SETTINGS)) as (incoming, outgoing):
        while site := incoming.recv_bytes().decode():
            outgoing.send_bytes(runtimes[site].handle(incoming.recv_bytes()))

    assert json.loads((run / "summary.json").read_text())["missing"] == []
    assert (run / "model/model.safetensors").read_bytes() == model


@pytest.mark.parametrize("lacked", ["setting novelty", "feature newer-training"])
def test_a_released_site_that_is_too_old_and_the_lead_are_both_told_what_it_lacks(
    lacked, released_site, newer_settings, fixtures, tmp_path, monkeypatch
):
    (state, divert), run = released_site, tmp_path / lacked.split()[0]
    if lacked.startswith("feature"):
        monkeypatch.setattr(FedAvg, "_required_features", classmethod(lambda *_: {"newer-training"}))
    settings = SETTINGS | {"min_sites": 3, "novelty": int(lacked.startswith("setting"))}

    with pytest.raises(octfl.RunError, match=rf"Before training, .* site-2: its octfl lacks the {lacked} \(install"):
        run_over_network(fixtures / "fed", run, "fedavg", fault=divert, **settings)

    assert lacked.split()[1] in (state / "errors.log").read_text().splitlines()[-1]
    assert {line["step"] for line in lines(state / "messages.jsonl") if line["run"] == run.name} == {"hello"}
