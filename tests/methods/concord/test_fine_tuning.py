"""What `concord` does between the label check and the rounds."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import octfl
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.federation.server.checkpoint import Checkpoint
from octfl.methods.common.closed_form_head import linear_head, with_random_columns
from octfl.methods.configuration import configure
from tests.support import TINY, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
STILL = {"rounds": 1, "learning_rate": 1e-9}


def steps(run, site):
    return [message["step"] for message in lines(run / "sites" / site / "messages.jsonl")]


@pytest.fixture(scope="module")
def untrained(tiny_network, federation, tmp_path_factory):
    """A run that learns nothing in its round, the head that it sent out, and its summary."""
    run, sent = tmp_path_factory.mktemp("concord") / "run", {}

    def watch(site, message, deliver):
        request = decode(message, Request)
        if request.step == "train":
            sent.update(request.body["request"]["weights"])
        return deliver(message)

    return run, sent, run_over_network(federation, run, "concord", fault=watch, **STILL)


def test_the_standardisation_is_folded_into_the_head():
    head = linear_head(np.array([[2.0], [6], [0.5]]), mean=np.array([1.0, 2]), scale=np.array([2.0, 3]))
    assert (head["weight"].tolist(), head["bias"].tolist()) == ([[1, 2]], [0])  # 10 × 0.5 − 1 − 4


def test_a_class_that_no_site_reports_gets_coefficients_as_large_as_the_others():
    coefficients = np.array([[1.0, 5, 0]] * 2000 + [[4, 8, -9]])
    found = with_random_columns(coefficients, np.array([False, False, True]), np.random.default_rng(0))
    np.testing.assert_array_equal(found[:, :2], coefficients[:, :2])
    assert [found[:-1, 2].mean(), found[:-1, 2].std(), found[-1, 2]] == pytest.approx([3, 2, 6], abs=0.1)


@pytest.mark.slow
def test_the_closed_form_head_classifies_before_any_training(untrained, federation):
    run, _, _ = untrained
    assert lines(run / "metrics.jsonl")[0]["loss"] < 0.8 * np.log(4)
    rows = octfl.predict(run, federation / "test").rows
    assert np.mean([row.label == row.file.split("/")[0] for row in rows]) > 0.5


@pytest.mark.slow
def test_the_model_carries_the_prior_and_the_sites_train_without_it(untrained):
    run, sent, summary = untrained
    labels = [row.label for site in summary["sites"] for row in octfl.export_labels(run / "sites" / site)]
    prior = 0.5 * np.log([labels.count(name) / len(labels) for name in summary["classes"]])
    np.testing.assert_allclose(Checkpoint.load(run).state["prior"], prior, atol=1e-6)
    np.testing.assert_allclose(
        load_file(run / "model/model.safetensors")["head.bias"], sent["head.bias"] + prior, atol=1e-4
    )


@pytest.mark.slow
def test_a_kept_head_is_not_fitted_again(untrained, federation, tmp_path):
    model = untrained[0] / "model"
    settings = TINY | STILL | {"weights": str(model)}
    octfl.simulate(federation, out=tmp_path / "run", method="concord", engine="local", **settings)
    assert "embed_for_head" not in steps(tmp_path / "run", "site-1")
    before, after = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "run/model"))
    for name in ("head.weight", "head.bias"):
        np.testing.assert_allclose(after[name], before[name], atol=1e-4)


@pytest.mark.slow
def test_sites_may_withhold_the_heads_statistics_and_the_rate_decays(federation, tmp_path, monkeypatch):
    rates, adam = [], torch.optim.Adam
    monkeypatch.setattr(torch.optim, "Adam", lambda p, rate, *a, **k: rates.append(rate) or adam(p, rate, *a, **k))
    withheld = {"all": {"head_statistics": False}}
    summary = run_over_network(federation, tmp_path / "run", "concord", site=withheld, rounds=3, rate_decay=0.2)
    assert any("began with a random head" in note for note in summary["notes"])
    assert rates[::3] == pytest.approx([1e-3, 2e-4, 1e-4])


def test_random_weights_are_not_frozen():
    assert [configure("concord", None, {"weights": w})[1].frozen_stages for w in ("imagenet", "none")] == [1, 0]
