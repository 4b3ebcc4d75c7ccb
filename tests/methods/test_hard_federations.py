"""Every method meets the same awkward federations, and an interruption."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import octfl
from octfl.methods import find_method, method_names
from tests.support import lay_out, lines, run_over_network

LEARNING = [name for name in method_names() if not find_method(name).only_reads]
pytestmark = [pytest.mark.usefixtures("tiny_network"), pytest.mark.parametrize("method", LEARNING)]
LEAST_ROUNDS = {"fedcorr": 5, "tabasco": 3}
SHORT = {"prepare": "paper", "stage1_epochs": 1, "negative_steps": 1}


@pytest.fixture(scope="module")
def two_classes(phantoms, tmp_path_factory):
    sites = {"a": {"CNV": 10, "NORMAL": 10}, "b": {"CNV": 6, "NORMAL": 6}, "c": {"NORMAL": 6}}
    return lay_out(phantoms, tmp_path_factory.mktemp("two"), sites)


@pytest.fixture(scope="module")
def ragged(phantoms, tmp_path_factory):
    """Nobody holds DRUSEN, DME is too rare to report, one site has 20 scans and one a single class."""
    sites = {"a": {"CNV": 10, "NORMAL": 10}, "b": {"CNV": 6, "DME": 2, "NORMAL": 6}, "c": {"CNV": 6}}
    return lay_out(phantoms, tmp_path_factory.mktemp("ragged"), sites)


def run(federation, out, method, rounds, **settings):
    fields = find_method(method).settings_type.model_fields
    short = {name: value for name, value in (SHORT | {"rounds": rounds}).items() if name in fields}
    return run_over_network(federation, out, method, trusted_sites=["a"], **short, **settings)


def assert_sound(out, summary, method, rounds):
    for state in (out / "sites").iterdir():
        octfl.verify_audit(state, heads=out / "audit-heads.jsonl")
    assert not list(out.glob("sites/*/errors.log"))
    assert not summary["sites"]["a"]["flagged"]
    assert summary["sites"]["a"]["edits"] == 0
    if find_method(method).trains:
        assert summary["rounds_completed"] == (1 if method == "concord-fast" else rounds)
        assert not [line["missing"] for line in lines(out / "metrics.jsonl") if line["missing"]]
        assert all(np.isfinite(array).all() for array in load_file(out / "model/model.safetensors").values())


@pytest.mark.slow
def test_absent_rare_and_single_classes_in_two_rounds_work_or_are_refused(method, ragged, tmp_path):
    classes, rounds = ["CNV", "DME", "DRUSEN", "NORMAL"], LEAST_ROUNDS.get(method, 2)
    if rounds > 2:
        with pytest.raises(octfl.InputError, match=f"at least {rounds}"):
            run(ragged, tmp_path / "short", method, classes=classes, rounds=2)
        assert not list(tmp_path.glob("short/sites/*/audit.jsonl"))
    assert_sound(
        tmp_path / "run", run(ragged, tmp_path / "run", method, classes=classes, rounds=rounds), method, rounds
    )


class Interrupted(BaseException):
    pass


@pytest.mark.slow
def test_two_classes_work_and_an_interrupted_run_ends_as_an_unbroken_one(method, two_classes, tmp_path):
    rounds, asked = LEAST_ROUNDS.get(method, 3), []

    def interrupt(site, message, deliver):
        answer = deliver(message)
        asked.append(site)
        if len(asked) == stop_at:
            raise Interrupted
        return answer

    stop_at, whole, broken = 0, tmp_path / "a/run", tmp_path / "b/run"
    assert_sound(whole, run(two_classes, whole, method, rounds=rounds, fault=interrupt), method, rounds)
    stop_at = 2 * len(asked) - 7  # in the last round, or just before it
    with pytest.raises(Interrupted):
        run(two_classes, broken, method, rounds=rounds, fault=interrupt)
    run(two_classes, broken, method, rounds=rounds)

    for site in "abc":
        assert octfl.export_labels(broken / "sites" / site) == octfl.export_labels(whole / "sites" / site)
    if find_method(method).trains:
        assert (broken / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_runs_on_a_gpu(method, two_classes, tmp_path):
    rounds = LEAST_ROUNDS.get(method, 3)
    summary = run(two_classes, tmp_path / "run", method, rounds=rounds, device="cuda")
    assert_sound(tmp_path / "run", summary, method, rounds)
