"""What each `label_edits` policy lets a whole run do."""

import shutil
import time

import numpy as np
import pytest

import octfl
from octfl.data.cache.store import ArrayStore, Cache
from octfl.data.records import ImageKey
from tests.support import lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
CONCORD = {"method": "concord", "rounds": 1}


def model(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_review_trains_on_just_the_accepted_labels_and_never_on_none(federation, tmp_path):
    def run(name, policy, data=federation, states=None, **settings):
        site = {"all": {"label_edits": policy}}
        return run_over_network(data, tmp_path / name, site=site, states=states, **CONCORD | settings)

    states = tmp_path / "states"
    sites = run("first", "review", states=states)["sites"]
    (noisy,) = (name for name, site in sites.items() if site["flagged"])
    assert (sites[noisy]["edits"], sites[noisy]["proposals"] > 10) == (0, True)
    accepted = [entry for entry in octfl.audit_entries(states / noisy) if entry["action"] == "propose"][:3]
    for entry in accepted:
        octfl.decide(states / noisy, entry["scan"], "accept", label=entry["new"], by="A. Tester", reason="a test")

    assert run("second", "review", states=states)["sites"][noisy]["edits"] == 3
    assert run("never", "never", states=states)["sites"][noisy]["edits"] == 0
    assert run("apply", "apply", states=states)["sites"][noisy]["edits"] > 10

    by_hand = shutil.copytree(federation, tmp_path / "by-hand")
    table = (by_hand / noisy / "labels.csv").read_text()
    for entry in accepted:
        table = table.replace(f"{entry['file']},{entry['old']},", f"{entry['file']},{entry['new']},")
    (by_hand / noisy / "labels.csv").write_text(table)
    run("unedited", "apply", by_hand, min_evidence=1e9)
    assert model(tmp_path / "second") == model(tmp_path / "unedited")
    assert model(tmp_path / "never") == model(tmp_path / "first") != model(tmp_path / "second")


@pytest.mark.slow
def test_held_back_patients_are_scored_by_counts_with_flagged_sites_apart(federation, tmp_path):
    summary = run_over_network(
        federation, tmp_path / "run", holdback=0.4, site={"all": {"min_class_count": 2}}, **CONCORD
    )

    (noisy,) = (site for site in summary["sites"].values() if site["flagged"])
    assert summary["held_back"]["flagged"] == noisy["held_back"]
    assert summary["held_back"]["unflagged"]["samples"] == sum(
        site["held_back"]["samples"] for site in summary["sites"].values() if not site["flagged"]
    )
    assert summary["missing"] == []
    for name, site in summary["sites"].items():
        assert all(sum(row) == 0 or sum(row) >= 2 for row in site["held_back"]["confusion"])
        sent = [m["fields"] for m in lines(tmp_path / "run/sites" / name / "messages.jsonl") if m["step"] == "evaluate"]
        assert [{k: v for k, v in fields.items() if k.startswith("body")} for fields in sent] == [
            {"body.table.rows": [4, 4]}
        ]


@pytest.mark.usefixtures("tiny_network")
def test_a_run_trims_a_sites_cache_to_the_limit_in_its_site_yaml(federation, tmp_path, monkeypatch):
    limits = {"site-1": 1e-9, "site-2": None}
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: 0)
        stores = [ArrayStore(Cache(tmp_path / name), "old", (4,), np.uint8) for name in limits]
        for store in stores:
            store.add({ImageKey("scan"): np.arange(4)})

    site = {name: {"cache": tmp_path / name, "cache_gib": gib} for name, gib in limits.items()}
    run_over_network(federation, tmp_path / "run", "fedavg", site=site, rounds=1)

    assert [store.missing([ImageKey("scan")]) for store in stores] == [{ImageKey("scan")}, set()]
