"""Each method's idea at work, on phantoms with planted wrong labels or missing classes."""

import csv
import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import octfl
from octfl.data.phantoms import write_phantoms
from octfl.experiments.split.truth import read_truth, score_run
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig
from octfl.federation.protocol.messages import Response
from octfl.federation.protocol.records import decode
from octfl.federation.server.public_images import public_images
from octfl.federation.settings import Settings
from octfl.methods.baselines.fedned import negative_distillation_loss
from octfl.methods.common.averaging import distance
from octfl.training.device import choose_compute
from octfl.training.loop import outputs
from octfl.training.networks import Networks
from tests.support import TINY, lay_out, lines, plain_start, run_over_network

pytestmark = [pytest.mark.usefixtures("tiny_network"), pytest.mark.slow]


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """Settings that start from a backbone which has seen other phantoms, so that a few rounds do."""
    folder = tmp_path_factory.mktemp("warm")
    write_phantoms(folder / "fed/only", per_class=40, seed=7)
    run_over_network(folder / "fed", folder / "run", "fedavg", rounds=1, local_epochs=6)
    return {"weights": str(folder / "run/model/model.safetensors"), "batch_size": 8, "evaluate_every": 99}


@pytest.fixture(scope="module")
def planted(federation):
    """The noisy site, and its files with a wrong label."""
    wrong = {}
    for (site, file, _), label in read_truth(federation).items():
        with (federation / site / "labels.csv").open(encoding="utf-8-sig") as table:
            if {row["file"]: row["label"] for row in csv.DictReader(table)}[file] != label:
                wrong.setdefault(site, set()).add(file)
    ((site, files),) = wrong.items()
    return site, files


def simulate(federation, out, method, **settings):
    return octfl.simulate(federation, out=out, method=method, engine="local", **TINY | plain_start(method) | settings)


def standing(state, action):
    last = {entry["file"]: entry["action"] for entry in octfl.audit_entries(state) if entry["scan"]}
    return {file for file, found in last.items() if found == action}


def weights(run):
    return load_file(run / "model/model.safetensors")


@pytest.mark.parametrize(("method", "settings"), [("rofl", {"forget_rate": 0.3}), ("tabasco", {}), ("fedrg", {})])
def test_planted_labels_end_up_as_suspects_and_none_is_changed(method, settings, warm, planted, federation, tmp_path):
    site, wrong = planted
    summary = simulate(federation, tmp_path / "run", method, rounds=4, **warm, **settings)
    suspects = standing(tmp_path / "run/sites" / site, "suspect")
    assert len(suspects & wrong) >= 0.8 * len(suspects)
    assert len(suspects & wrong) >= (0.7 if method == "fedrg" else 0.8) * len(wrong)
    assert not any(found["edits"] for found in summary["sites"].values())
    set_aside = [line["edits"][site] for line in lines(tmp_path / "run/metrics.jsonl")]
    assert (set_aside[-1] > 0) == (method != "fedrg")


@pytest.mark.parametrize("method", ["fedcorr", "fedelc"])
def test_planted_labels_are_corrected(method, warm, planted, federation, tmp_path):
    summary = simulate(federation, tmp_path / "run", method, rounds=6, **warm)
    assert [name for name, site in summary["sites"].items() if site["flagged"]] == [planted[0]]
    assert min(summary["truth"]["recovery"], summary["truth"]["precision"]) > 0.6


def test_fednoro_finds_the_noisy_site_and_gives_it_less_weight(warm, planted, federation, tmp_path):
    sites = simulate(federation, tmp_path / "run", "fednoro", rounds=2, **warm)["sites"]
    before, after = (line["site_share"][planted[0]] for line in lines(tmp_path / "run/metrics.jsonl"))
    assert [name for name, site in sites.items() if site["flagged"]] == [planted[0]]
    assert after == pytest.approx(before / np.e / (1 - before + before / np.e))


def test_fedned_marks_the_noisy_site_and_trains_it_on_predictions(warm, planted, federation, phantoms, tmp_path):
    write_phantoms(tmp_path / "public", per_class=4, seed=9)
    summary = simulate(federation, tmp_path / "run", "fedned", rounds=3, public_data=str(tmp_path / "public"), **warm)
    site, wrong = planted
    shares = [line["site_share"] for line in lines(tmp_path / "run/metrics.jsonl")]
    assert summary["sites"][site]["flagged"]
    assert shares[0].keys() - shares[1].keys() == {site}
    assert summary["test"]["accuracy"] > 0.9
    assert len(standing(tmp_path / "run/sites" / site, "suspect") & wrong) > 0.6 * len(wrong)
    with pytest.raises(octfl.InputError, match="also in the test set"):
        simulate(federation, tmp_path / "leak", "fedned", public_data=str(phantoms))


def test_fedned_distils_away_from_the_bad_teacher_at_its_rate(warm, planted, federation, tmp_path, monkeypatch):
    handle, reply = SiteRuntime.handle, {}

    def overheard(runtime, message):
        answer = handle(runtime, message)
        reply.update(decode(answer, Response).body if runtime._name == planted[0] else {})
        return answer

    monkeypatch.setattr(SiteRuntime, "handle", overheard)
    simulate(federation, tmp_path / "with", "fedned", rounds=2, **warm)
    simulate(federation, tmp_path / "without", "fedned", rounds=2, negative_steps=0, **warm)
    before, after, compute = weights(tmp_path / "without"), weights(tmp_path / "with"), choose_compute("cpu")
    pool = public_images(CoordinatorConfig(runs=tmp_path), "synthetic", Settings(image_size=32), 128)
    network = Networks("resnet18", 4, compute)
    teacher, *students = (
        torch.from_numpy(outputs(network(found), pool, compute)[1])
        for found in (reply["supervised"]["weights"], before, after)
    )

    losses = [negative_distillation_loss(student, teacher[:, None]).mean() for student in students]
    assert losses[1] < 0.99 * losses[0]
    assert np.abs(after["head.weight"] - before["head.weight"]).max() == pytest.approx(10 * 1e-4, rel=0.1)
    assert all(np.array_equal(after[name], before[name]) for name in after if not name.startswith("head."))


def test_fedned_does_not_collapse_where_skewed_sites_swap_classes(phantoms, tmp_path):
    fed, run = tmp_path / "fed", tmp_path / "run"
    octfl.split_data(phantoms, out=fed, alpha=0.5, noise="asymmetric", rate=0.6, seed=0)
    summary = simulate(fed, run, "fedned", rounds=8, batch_size=8, evaluate_every=99)

    assert np.sum(summary["test_confusion"], axis=0).max() < 0.6 * np.sum(summary["test_confusion"])
    assert sum(site["flagged"] for site in summary["sites"].values()) < 4


@pytest.mark.parametrize("method", ["rofl", "tabasco", "fedelc"])
def test_under_review_a_method_only_proposes(method, planted, federation, tmp_path):
    run = tmp_path / "run"
    run_over_network(federation, run, method, site={"all": {"label_edits": "review"}}, rounds=3, batch_size=8)
    actions = {entry["action"] for entry in octfl.audit_entries(run / "sites" / planted[0])}
    assert actions & {"propose", "edit", "targets"} == {"propose"}
    assert score_run(federation, run, [planted[0]])["precision"] is None


def test_fedprox_stays_nearer_the_start_and_without_its_term_is_fedavg(federation, tmp_path):
    runs = {"start": ("fedavg", {"learning_rate": 1e-12}), "avg": ("fedavg", {})}
    runs |= {"free": ("fedprox", {"proximal": 0}), "held": ("fedprox", {"proximal": 20})}
    for name, (method, settings) in runs.items():
        run_over_network(federation, tmp_path / name, method, rounds=1, batch_size=8, **settings)
    start, avg, free, held = ({k: v for k, v in weights(tmp_path / n).items() if "running" not in k} for n in runs)
    assert distance(avg, free) == 0
    assert distance(start, held) < 0.7 * distance(start, avg)


def test_robust_losses_memorise_fewer_wrong_labels_than_cross_entropy(warm, planted, federation, tmp_path):
    site, wrong = planted
    (tmp_path / "fed").mkdir()
    (tmp_path / "fed" / site).symlink_to(federation / site)
    truth, right = read_truth(federation), {}
    for method in ("fedavg", "sce", "fedlsr"):
        simulate(tmp_path / "fed", tmp_path / method, method, rounds=1, local_epochs=14, **warm)
        rows = [row for row in octfl.predict(tmp_path / method, federation / site).rows if row.file in wrong]
        right[method] = np.mean([row.label == truth[site, row.file, row.frame] for row in rows])
    assert min(right["sce"], right["fedlsr"]) > right["fedavg"] + 0.15


@pytest.fixture(scope="module")
def skewed(phantoms, tmp_path_factory):
    sites = {"a": {"CNV": 36, "DME": 6}, "b": {"DRUSEN": 16, "NORMAL": 16}, "c": {"DME": 6, "NORMAL": 16}}
    sites["test"] = dict.fromkeys(["CNV", "DME", "DRUSEN", "NORMAL"], 12)
    return lay_out(phantoms, tmp_path_factory.mktemp("skewed"), sites)


def test_a_fedgrc_sites_own_head_recognises_classes_that_it_never_saw(warm, skewed, tmp_path):
    run = tmp_path / "run"
    summary = simulate(skewed, run, "fedgrc", rounds=2, **warm)
    personal = run / "sites/a/models" / summary["run"]
    unseen = [row.label == row.file.split("/")[0] for row in octfl.predict(personal, skewed / "test").rows[24:]]
    assert np.mean(unseen) > 0.8
    assert summary["closing"]["measures"]["personal_heads"]["sites"]["a"]["unseen"] == pytest.approx(np.mean(unseen))
    assert json.loads((personal / "model.json").read_text())["personalised"]["CNV"] == 36 / (36 + 64)
    assert distance(load_file(personal / "model.safetensors"), weights(run)) > 0
    (sent,) = (m["fields"] for m in lines(run / "sites/a/messages.jsonl") if m["step"] == "report_moments")
    assert sent["body.scatter.top.vectors"] == [21, 64 + 64 + 128]


def test_any_method_can_close_with_the_mahalanobis_head_and_a_site_can_withhold_its_part(skewed, tmp_path):
    run = tmp_path / "run"
    summary = run_over_network(
        skewed, run, "sce", rounds=1, mahalanobis_head=True, site={"b": {"head_statistics": False}}
    )
    (sent,) = (m["fields"] for m in lines(run / "sites/b/messages.jsonl") if m["step"] == "report_moments")
    assert not [field for field in sent if field.startswith("body")]
    assert summary["notes"] == ["No site could report DRUSEN, so the Mahalanobis head never predicts it."]
    assert {row.label for row in octfl.predict(run, skewed / "test").rows} == {"CNV", "DME", "NORMAL"}


@pytest.mark.parametrize("tail", [False, True])
def test_cafedcl_recognises_a_rare_class_and_can_top_it_up(tail, warm, skewed, tmp_path):
    run = tmp_path / "run"
    summary = simulate(skewed, run, "cafedcl", rounds=2, tail_augmentation=tail, generator_steps=10, **warm)
    last = lines(run / "metrics.jsonl")[-1]
    total = sum(sum(by_class.values()) for by_class in last["confidence"].values())
    assert summary["test_confusion"][1][1] >= 10
    assert last["confidence"]["a"]["CNV"] > last["confidence"]["a"]["DME"]
    assert last["site_share"]["a"] == pytest.approx(sum(last["confidence"]["a"].values()) / total)
    assert last.get("synthetic") == ({"a": 6, "b": 0, "c": 0} if tail else None)
    assert json.loads((run / "model/model.json").read_text())["head"] == "prototypes"


def test_without_statistics_for_the_head_a_run_keeps_its_model(skewed, tmp_path):
    summary = run_over_network(skewed, tmp_path / "run", "fedgrc", rounds=1, site={"all": {"head_statistics": False}})
    assert summary["notes"][-1].startswith("The model keeps its own head")
    assert json.loads((tmp_path / "run/model/model.json").read_text())["head"] == "linear"


def test_a_site_left_with_too_few_scans_after_its_holdback_sends_nothing(phantoms, tmp_path):
    lay_out(phantoms, tmp_path / "fed", {"a": {"CNV": 12, "DME": 12}, "b": {"CNV": 12, "DME": 12}, "c": {"CNV": 6}})
    run_over_network(tmp_path / "fed", tmp_path / "run", "fedavg", rounds=1, holdback=0.4, secure_aggregation=False)
    (line,) = lines(tmp_path / "run/metrics.jsonl")
    assert (list(line["site_share"]), list(line["missing"])) == (["a", "b"], ["c"])
    assert "lower 'holdback'" in (tmp_path / "run/sites/c/errors.log").read_text()
