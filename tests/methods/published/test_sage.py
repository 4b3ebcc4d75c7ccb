"""SAGE's formulas on worked values, and what its sites do with each kind of scan."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import octfl
from octfl.methods.common.averaging import distance
from octfl.methods.published import sage
from tests.methods.worked import close, rows
from tests.support import lay_out, lines, run_over_network, without_labels

pytestmark = pytest.mark.usefixtures("tiny_network")
SITES = {"a": {"CNV": 8, "NORMAL": 8}, "b": {"CNV": 12, "NORMAL": 12}}


@pytest.mark.parametrize(
    ("local", "received", "target"),
    [
        ((0.97, 0.02, 0.01), (0.02, 0.97, 0.01), (1, 0, 0)),
        ((0.97, 0.02, 0.01), (0.07, 0.92, 0.01), (0.5, 0.5, 0)),
        ((0.99, 0.005, 0.005), (0.01, 0.2, 0.79), (0.0625, 0, 0.9375)),
        ((0.99, 0.005, 0.005), (0.79, 0.2, 0.01), (1, 0, 0)),
        ((0.95, 0.04, 0.01), (0, 1, 0), (0.5, 0.5, 0)),
        ((0.94, 0.05, 0.01), (0.04, 0.95, 0.01), (0, 1, 0)),
        ((0.94, 0.05, 0.01), (0.94, 0.05, 0.01), (0, 0, 0)),
    ],
)
def test_the_target_leans_to_the_global_model_as_the_confidences_part(local, received, target):
    close(sage.pseudo_targets(rows(local), rows(received), 0.95), target)


def test_the_loss_is_a_divergence_averaged_over_masked_scans_too():
    logits = rows((2, 1, 0), (2, 1, 0), (2, 1, 0))  # ln p = -0.407606, -1.407606, -2.407606
    targets = rows((0, 1, 0), (0.5, 0.5, 0), (0, 0, 0))
    close(sage.pseudo_loss(logits, targets), (1.407606 + (0.907606 - np.log(2)) + 0) / 3)


def test_every_scan_is_dealt_before_any_comes_again():
    deal = sage.cycling_sampler(np.arange(10, 16), np.random.default_rng(0))
    first = np.concatenate([deal(4), deal(4), deal(4)])
    assert sorted(first[:6]) == sorted(first[6:]) == list(range(10, 16))
    assert (len(deal(99)), len(sage.cycling_sampler(np.arange(0), np.random.default_rng(0))(4))) == (6, 0)


def weights(run):
    return load_file(run / "model/model.safetensors")


def test_without_unlabelled_scans_it_is_fedavg_and_excluded_ones_are_not_unlabelled(phantoms, tmp_path):
    fed, states = lay_out(phantoms, tmp_path / "fed", SITES), tmp_path / "states"
    bare = without_labels(fed / "b", keep=6)
    run_over_network(fed, tmp_path / "with", "sage", rounds=1, states=states)
    for file in bare:
        octfl.decide(states / "b", file, "exclude", by="Ann", reason="Ungradable.")
    for method in ("sage", "fedavg"):
        run_over_network(fed, tmp_path / method, method, rounds=1, states=states)

    assert distance(weights(tmp_path / "sage"), weights(tmp_path / "fedavg")) == 0
    assert distance(weights(tmp_path / "with"), weights(tmp_path / "fedavg")) > 0


@pytest.mark.parametrize(("confidence", "share"), [(0.5, 0.6), (1, None)])
def test_a_site_without_labels_counts_once_it_has_sure_predictions(confidence, share, phantoms, tmp_path):
    fed, run = lay_out(phantoms, tmp_path / "fed", SITES), tmp_path / "run"
    without_labels(fed / "b")
    summary = run_over_network(fed, run, "sage", rounds=1, pseudo_confidence=confidence, secure_aggregation=False)

    (line,) = lines(run / "metrics.jsonl")
    entries = list(octfl.audit_entries(run / "sites/b"))
    assert (line["site_share"].get("b"), summary["missing"], summary["sites"]["b"]["samples"]) == (share, [], 24)
    assert {entry["action"] for entry in entries} == {"import", "open", "begin", "close"}
    assert [len(entry["detail"]["loss_terms"]) for entry in entries if entry["action"] == "open"] == [1]


def test_the_guessed_targets_reach_the_weights(phantoms, tmp_path):
    fed = lay_out(phantoms, tmp_path / "fed", SITES)
    without_labels(fed / "b")
    for weight in (0, 1):
        run_over_network(fed, tmp_path / f"w{weight}", "sage", rounds=1, pseudo_confidence=0.5, pseudo_weight=weight)
    assert np.abs(weights(tmp_path / "w0")["head.weight"] - weights(tmp_path / "w1")["head.weight"]).max() > 1e-4


def test_sites_without_labels_count_towards_a_masked_sum(phantoms, tmp_path):
    fed = lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 4, "NORMAL": 4} for site in "abcd"})
    for site in "bcd":
        without_labels(fed / site)
    masked = run_over_network(fed, tmp_path / "masked", "sage", rounds=1, pseudo_confidence=0.5)
    run_over_network(fed, tmp_path / "plain", "sage", rounds=1, pseudo_confidence=0.5, secure_aggregation=False)

    assert (masked["privacy"]["secure_aggregation"], masked["missing"]) == (True, [])
    assert len(lines(tmp_path / "plain/metrics.jsonl")[0]["site_share"]) == 4
    assert distance(weights(tmp_path / "masked"), weights(tmp_path / "plain")) < 1e-3
