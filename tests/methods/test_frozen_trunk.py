"""Every method that trains, on the cached features of a frozen trunk."""

import json

import numpy as np
import pytest
import timm
import torch
from safetensors.numpy import load_file
from safetensors.torch import save_file

import octfl
from octfl.data.cache.store import user_cache
from octfl.federation.client.inventory import listing_classes
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.federation.server.checkpoint import CHECKPOINT
from octfl.federation.settings import TrainingSettings
from octfl.inference.runners.with_monai_timm import classifier
from octfl.methods import find_method, find_settings, method_names
from octfl.methods.configuration import configure
from tests.support import lines, run_over_network

pytestmark = pytest.mark.usefixtures("unsynced")
FROZEN = {"backbone": "frozen:resnet18-lite", "batch_size": 16, "threads": 1, "secure_aggregation": False}
TRAINING = [name for name in method_names() if issubclass(find_settings(name), TrainingSettings)]
MEGABYTE = 2**20


def simulate(federation, out, method, **settings):
    return octfl.simulate(federation, out=out, method=method, engine="local", **FROZEN | settings)


def accuracy(model, folder):
    return np.mean([row.label == row.file.split("/")[0] for row in octfl.predict(model, folder).rows])


def model_bytes(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("method", TRAINING)
def test_it_learns_and_predicts_from_images_what_it_scored_from_features(method, federation, tmp_path):
    run = tmp_path / "run"
    quick = {"check_backbone": "resnet18-lite", "cached_views": 1, "identify": "published"}
    quick = {name: value for name, value in quick.items() if name in find_settings(method).model_fields}

    summary = simulate(federation, run, method, rounds=5, **quick)

    assert not summary["missing"]
    assert summary["test"]["accuracy"] > 0.7
    assert accuracy(run, federation / "test") == pytest.approx(summary["test"]["accuracy"])
    assert (
        lines(run / "sites/site-1/audit.jsonl")[-1]["model"]
        == json.loads((run / "model/model.json").read_text())["sha256"]
    )


def test_the_trunk_goes_once_to_a_site_that_lacks_features_and_into_no_checkpoint(federation, tmp_path):
    large = []

    def watch(site, message, deliver):
        if len(message) > 2 * MEGABYTE:
            large.append(site)
        return deliver(message)

    own_cache = {"site-2": {"cache": tmp_path / "cache"}}
    settings = FROZEN | {"rounds": 2, "secure_aggregation": True}
    for name in ("first", "second"):
        large.clear()
        run_over_network(federation, tmp_path / name, "fedavg", fault=watch, site=own_cache, **settings)
        assert large.count("site-2") == (name == "first")

    assert large == []
    assert (tmp_path / "second" / CHECKPOINT).stat().st_size < MEGABYTE
    assert [path.name for path in tmp_path.glob("cache/*/*view*")] == []
    own = {name for name in load_file(tmp_path / "second/model/model.safetensors") if not name.startswith("trunk.")}
    assert own == {"mean", "scale", "stages.0.weight", "stages.0.bias", "head.weight", "head.bias"}


def test_a_site_that_restarts_unnoticed_and_a_resumed_run_end_with_the_same_model(federation, tmp_path):
    def restart(site, message, deliver):
        if site == "site-2" and decode(message, Request).round == 2:
            config = SiteConfig(
                data=federation / site,
                state=tmp_path / "b/run/sites" / site,
                label_edits="apply",
                threads=1,
                cache=user_cache(),
            )
            return SiteRuntime(site, listing_classes(config), find_method).handle(message)
        if decode(message, Request).round == 3:
            raise KeyboardInterrupt
        return deliver(message)

    settings = FROZEN | {"rounds": 3, "holdback": 0.2}
    run_over_network(federation, tmp_path / "a/run", "fedavg", **settings)
    with pytest.raises(KeyboardInterrupt):
        run_over_network(federation, tmp_path / "b/run", "fedavg", fault=restart, **settings)
    summary = run_over_network(federation, tmp_path / "b/run", "fedavg", **settings)

    assert not summary["missing"]
    assert model_bytes(tmp_path / "a/run") == model_bytes(tmp_path / "b/run")


@pytest.mark.slow
def test_a_personal_model_has_heat_maps_and_both_exports_and_training_can_go_on(federation, tmp_path):
    run = tmp_path / "run"
    summary = simulate(federation, run, "fedgrc", rounds=3, cached_views=1)
    personal = run / "sites/site-1/models" / summary["run"]

    octfl.predict(personal, federation / "test", heatmaps=tmp_path / "maps")
    octfl.export_model(run, out=tmp_path / "onnx")  # it fails unless ONNX Runtime reproduces the model
    octfl.export_model(run, out=tmp_path / "bundle", format="monai-bundle")
    simulate(federation, tmp_path / "next", "fedavg", rounds=1, learning_rate=1e-9, weights=str(run))

    assert accuracy(personal, federation / "test") > 0.7
    assert len(list((tmp_path / "maps").rglob("*.png"))) == np.sum(summary["test_confusion"])
    network = dict(json.loads((tmp_path / "bundle/configs/inference.json").read_text())["network_def"])
    del network["_target_"]
    classifier(**network).load_state_dict(torch.load(tmp_path / "bundle/models/model.pt"))
    before, after = (load_file(folder / "model/model.safetensors") for folder in (run, tmp_path / "next"))
    for name in ("mean", "scale", "stages.0.weight"):
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)
    assert "sum_features" not in [line["step"] for line in lines(tmp_path / "next/sites/site-1/messages.jsonl")]


@pytest.mark.slow
def test_a_timm_trunk_comes_from_a_file_which_may_not_change(federation, tmp_path):
    file = tmp_path / "trunk.safetensors"
    settings = {"backbone": "frozen:timm:test_resnet", "weights": str(file)}
    save_file(timm.create_model("test_resnet").state_dict(), file)
    summary = simulate(federation, tmp_path / "run", "fedavg", rounds=1, **settings)
    assert accuracy(tmp_path / "run", federation / "test") == pytest.approx(summary["test"]["accuracy"])

    save_file(timm.create_model("test_resnet").state_dict(), file)
    with pytest.raises(octfl.InputError, match="have changed since the run began"):
        simulate(federation, tmp_path / "run", "fedavg", rounds=2, resume=True, **settings)
    with pytest.raises(octfl.InputError, match="Set 'weights' to a file"):
        simulate(federation, tmp_path / "other", "fedavg", backbone="frozen:timm:test_resnet")


def test_the_generator_of_images_is_refused():
    with pytest.raises(octfl.InputError, match="'tail_augmentation' generates images"):
        configure("cafedcl", None, FROZEN | {"tail_augmentation": True})


@pytest.mark.slow
def test_held_back_scans_are_scored_on_the_features_that_prediction_computes(federation, tmp_path, monkeypatch):
    monkeypatch.setenv("OCTFL_CACHE", str(tmp_path / "cache"))
    run = tmp_path / "run"
    simulate(federation, run, "fedavg", rounds=1, holdback=0.3)
    held_back = [len(octfl.export_labels(state, held_back=True)) for state in (run / "sites").iterdir()]
    tested = len(list(federation.glob("test/*/*.png")))

    (exact,) = (tmp_path / "cache").rglob("features-*-exact-1536.bin")
    assert exact.stat().st_size >= (sum(held_back) + tested) * 1536 * 4 > tested * 1536 * 4
