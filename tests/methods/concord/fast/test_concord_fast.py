import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax

import octfl
from octfl.data.cache.store import Cache, user_cache
from octfl.data.cases import patient_groups
from octfl.data.inventory.folder import take_inventory
from octfl.data.phantoms import CLASSES
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.methods.ridge.regression import patient_weights
from octfl.models.trunk_weights import trunk_weights
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder
from tests.support import lay_out, run_over_network

pytestmark = pytest.mark.usefixtures("unsynced")


def head(run):
    return {k.removeprefix("head."): v for k, v in load_file(run / "model/model.safetensors").items() if "head." in k}


def test_it_corrects_the_noisy_site_and_its_model_predicts_what_the_summary_says(fast_run, federation):
    summary = json.loads((fast_run / "summary.json").read_text())

    scored = octfl.evaluate(fast_run, federation / "test")

    assert min(summary["truth"]["recovery"], summary["truth"]["precision"], summary["test"]["accuracy"]) > 0.9
    assert scored["accuracy"] == pytest.approx(summary["test"]["accuracy"])
    assert json.loads((fast_run / "model/model.json").read_text())["head"] == "ridge"
    page = (fast_run / "report.html").read_text(encoding="utf-8")
    assert [text in page for text in ("left out of the fit", "<h2>Training", "learning_rate")] == [True, False, False]


@pytest.mark.slow
def test_a_site_that_holds_a_class_alone_loses_it_when_left_out(phantoms, tmp_path):
    shared = {"CNV": 10, "NORMAL": 10}
    federation = lay_out(phantoms, tmp_path / "fed", {"a": shared, "b": shared, "c": shared | {"DME": 20}})

    summary = run_over_network(federation, tmp_path / "run", "concord-fast", referable=["CNV", "DME"])

    gain = summary["sites"]["c"]["gain"]
    assert min(gain["alone"], gain["federated"]) > 0.9
    assert 0.4 < gain["left_out"] <= 0.5
    assert gain["federated"] == summary["evaluation"]["sites"]["c"]["accuracy"]
    assert summary["evaluation"]["pooled"]["referral"]["sensitivity"] == pytest.approx(49 / 50, abs=0.021)


def inputs(found, folder):
    """The scans of a folder, and the inputs of the head `found` for them."""
    cache, trunk = Cache(user_cache()), trunk_weights("dinov2-small", "imagenet")
    scans = take_inventory(folder, cache).scans
    features = Embedder(folder, scans, cache, choose_compute("cpu"))("dinov2-small", trunk, np.arange(len(scans)))
    return scans, np.column_stack([features, np.ones(len(scans))]) * found["scale"] + found["shift"]


@pytest.fixture(scope="module")
def under_never(federation, tmp_path_factory):
    run = tmp_path_factory.mktemp("never") / "run"
    sites = run_over_network(federation, run, "concord-fast", site={"all": {"label_edits": "never"}})["sites"]
    assert sum(site["edits"] for site in sites.values()) == 0
    return head(run)


@pytest.mark.slow
def test_under_never_the_model_is_a_ridge_regression_of_all_sites_scans_on_their_source_labels(under_never, federation):
    found, sums, moments, weight = under_never, 0, 0, 0
    for scans, x in (inputs(found, folder) for folder in federation.glob("site-*")):
        labels = [CLASSES.index(scan.label) for scan in scans]
        weights = patient_weights(patient_groups(scans))
        sums += (x.T * weights) @ np.eye(4)[labels]
        moments += (x.T * weights) @ x
        weight += weights.sum()

    ridge = np.linalg.solve(moments + weight * np.eye(len(moments)), sums)
    matrix = np.linalg.lstsq(ridge, found["coefficients"].T)[0]  # the calibration
    np.testing.assert_allclose(ridge @ matrix, found["coefficients"].T, atol=1e-4 * np.abs(found["coefficients"]).max())


@pytest.mark.slow
def test_review_changes_no_label_and_the_model_follows_the_doubtful_ones_less(under_never, federation, tmp_path):
    run = tmp_path / "run"
    sites = run_over_network(federation, run, "concord-fast", site={"all": {"label_edits": "review"}})["sites"]
    (noisy,) = (name for name, site in sites.items() if site["proposals"])
    doubted = {entry["file"] for entry in octfl.audit_entries(run / "sites" / noisy) if entry["action"] == "propose"}

    def belief(found):
        scans, x = inputs(found, federation / noisy)
        p = softmax(x @ found["coefficients"].T, axis=1)
        return np.mean([p[i, CLASSES.index(scan.label)] for i, scan in enumerate(scans) if scan.file in doubted])

    assert (sites[noisy]["edits"], belief(head(run)) < belief(under_never) / 2) == (0, True)


@pytest.mark.slow
def test_a_site_lost_before_the_first_sum_leaves_the_model_of_the_others(federation, tmp_path):
    fed = shutil.copytree(federation, tmp_path / "fed", ignore=shutil.ignore_patterns("site-1"))
    never = {"all": {"label_edits": "never"}}

    def drop(site, message, deliver):
        return None if (site, decode(message, Request).step) == ("site-1", "embed_scans") else deliver(message)

    summary = run_over_network(federation, tmp_path / "lost", "concord-fast", site=never, fault=drop)
    run_over_network(fed, tmp_path / "without", "concord-fast", site=never)

    assert [(absence["round"], absence["site"]) for absence in summary["missing"]] == [(0, "site-1")]
    np.testing.assert_equal(head(tmp_path / "lost"), head(tmp_path / "without"))
