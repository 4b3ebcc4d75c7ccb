"""Each site's own score, from the counts that leave it to the summary."""

import json
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest

import octfl
from octfl.evaluation.cases import answers_by_case
from octfl.federation.client.scoring import count_cases
from octfl.federation.client.site import Site
from octfl.federation.privacy.gate import Gate
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import Empty, decode, encode
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import FedAvg
from octfl.reporting.terminal import describe
from tests.support import lay_out, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")


@pytest.fixture(scope="module")
def fed(phantoms, tmp_path_factory):
    sites = {"a": {"CNV": 12, "NORMAL": 12}, "b": {"CNV": 8, "DME": 2, "NORMAL": 6}}
    return lay_out(phantoms, tmp_path_factory.mktemp("fed"), sites)


def always_the_first_class(site, labels, *, held_back):
    probabilities = np.eye(site.classes)[np.zeros_like(labels)]
    answers = answers_by_case(probabilities, labels, np.arange(len(labels)), site.groups, None)
    return count_cases(site, answers, held_back=held_back)


def steps(run, site):
    return [line["step"] for line in lines(run / "sites" / site / "messages.jsonl")]


@pytest.mark.parametrize(
    ("sizes", "held_back", "rows", "right", "counted"),
    [
        ([9, 6, 0, 0], False, [9, 6, 0, 0], 9, 15),
        ([9, 6, 3, 2], False, [9, 6, 0, 0], 9, 20),
        ([9, 6, 2, 0], False, [9, 0, 0, 0], 9, 17),
        ([2, 9, 0, 0], False, [0, 0, 0, 0], 2, 11),
        ([3, 6, 2, 0], True, [0, 6, 0, 0], 3, 11),
        ([9, 6, 2, 0], True, [9, 6, 0, 0], 9, 15),
        ([2, 1, 0, 0], False, [0, 0, 0, 0], 0, 0),
    ],
)
def test_small_classes_count_in_the_score_but_never_alone(sizes, held_back, rows, right, counted):
    labels = np.repeat([0, 1, 2, 3, -1], [*sizes, 3])
    site = SimpleNamespace(classes=4, min_class_count=5, groups=np.arange(len(labels)))

    sent = Gate({"classes": 4}, {}, 5).apply(always_the_first_class(site, labels, held_back=held_back))

    assert (sent.table.rows.sum(axis=1).tolist(), sent.right, sent.counted) == (rows, right, counted)
    assert sent.scans == sum(sizes)
    assert counted - sum(rows) not in range(1, 5)


def test_by_default_each_site_is_scored_on_all_its_scans_as_evaluate_would(fed, tmp_path):
    summary = run_over_network(fed, tmp_path / "run", "fedavg", rounds=2)

    found = {name: octfl.evaluate(tmp_path / "run", fed / name, device="cpu") for name in "ab"}
    for name, site in summary["sites"].items():
        score = site["score"]
        assert (score["basis"], score["samples"], score["withheld"]) == ("training", site["samples"], 0)
        assert score["accuracy"] == pytest.approx(found[name]["accuracy"], abs=0.07)  # bf16 may turn one scan
    assert [sum(row) for row in summary["sites"]["b"]["score"]["confusion"]] == [8, 0, 0]
    worst = summary["worst_site"]
    assert worst["accuracy"] == min(site["score"]["accuracy"] for site in summary["sites"].values())
    assert f"Lowest agreement with a site's labels: {worst['accuracy']:.1%}, at {worst['site']}" in describe(summary)
    assert "optimistic" in describe(summary)


def test_held_back_patients_are_used_where_enough_of_their_scans_may_be_counted(fed, tmp_path):
    sites = run_over_network(fed, tmp_path / "run", "fedavg", rounds=1, holdback=0.25)["sites"]
    assert [(s["score"]["basis"], s["score"]["samples"] + s["score"]["withheld"]) for s in sites.values()] == [
        ("held_back", 6),
        ("training", 12),
    ]


@pytest.mark.parametrize("spoilt", [None, {"scans": 1}])
def test_a_site_that_fails_at_its_score_has_none_and_fails_no_run(fed, tmp_path, spoilt):
    def spoil(site, message, deliver):
        response = decode(deliver(message), Response)
        if (site, decode(message, Request).step) != ("b", "score_site"):
            return encode(response)
        return spoilt and encode(response.model_copy(update={"body": response.body | spoilt}))

    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=spoil, rounds=1, min_sites=2)

    assert (summary["missing"], summary["sites"]["b"]["score"], summary["worst_site"]["site"]) == ([], None, "a")
    assert "without the step score_site at b" in (tmp_path / "run/run.log").read_text()


@pytest.mark.slow
def test_a_sites_score_does_not_count_the_methods_edits_as_its_labels(fast_run):
    summary = json.loads((fast_run / "summary.json").read_text())
    (noisy,) = summary["truth"]["noisy_sites"]
    rows = octfl.export_labels(fast_run / "sites" / noisy)
    unchanged = np.mean([row.label == row.original_label for row in rows])

    assert unchanged < 0.7
    assert summary["sites"][noisy]["score"]["accuracy"] == pytest.approx(unchanged, abs=0.15)


@Step
def say_cnv(site: Site[Any], request: Empty) -> SiteCounts:
    return always_the_first_class(site, site.labels.current, held_back=False)


def test_a_method_that_supplies_the_counts_is_spared_the_pass(fed, tmp_path, monkeypatch):
    monkeypatch.setattr(FedAvg, "steps", (*FedAvg.steps, say_cnv))
    monkeypatch.setattr(FedAvg, "site_counts", lambda self, state: self.federation.ask_all(say_cnv, Empty()))

    summary = run_over_network(fed, tmp_path / "run", "fedavg", rounds=1)

    assert summary["worst_site"] == {"site": "a", "accuracy": 0.5, "basis": "left_out"}
    assert "score_site" not in steps(tmp_path / "run", "a")


@pytest.mark.slow
def test_a_frozen_trunk_reaches_a_site_once_unless_the_site_has_lost_it(federation, tmp_path):
    def trunks_sent(run):
        sent = []

        def watch(site, message, deliver):
            weights = decode(message, Request).body.get("weights", {})
            sent.append(site == "site-1" and sum(array.size for array in weights.values()) > 1e6)
            return deliver(message)

        settings = {"holdback": 0.3, "check_backbone": "resnet18-lite"}
        own_cache = {"site-1": {"cache": tmp_path / "cache"}}
        summary = run_over_network(federation, tmp_path / run, "concord-fast", fault=watch, site=own_cache, **settings)
        return sum(sent), summary["sites"]["site-1"]["score"]

    first, score = trunks_sent("first")
    assert (first, score["basis"]) == (1, "held_back")
    assert trunks_sent("kept") == (0, score)
    next((tmp_path / "cache").rglob("trunk.safetensors")).write_bytes(b"damaged")
    assert trunks_sent("lost") == (1, score)
