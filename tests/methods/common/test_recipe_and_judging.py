"""What the methods share before they train: a fitted head, a decaying rate, and the label check's verdicts."""

import pytest

import octfl
from octfl.experiments.split.truth import score_run
from octfl.methods import find_settings, method_names
from octfl.methods.configuration import configure
from octfl.storage.migrations.settings import upgrade_job
from tests.support import lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
JUDGING = [name for name in method_names() if "identify" in find_settings(name).model_fields]
CONFIRMED = {"identify": "confirmed", "check_backbone": "resnet18-lite", "backbone": "frozen:resnet18-lite"}


@pytest.fixture(scope="module")
def right_labels(phantoms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("right") / "fed"
    octfl.split_data(phantoms, out=folder, sites=3, alpha=100, noisy_share=0)
    return folder


def test_every_method_that_judges_sites_defaults_to_the_label_check():
    assert set(JUDGING) == {"oct-fedsir", "fedsir", "spectral-pruning", "fedcorr", "fednoro", "fedelc", "fedned"}
    for method in JUDGING:
        assert configure(method, None, {})[1].identify == "confirmed"
        assert configure(method, None, {"identify": "spectral"})[1].identify == "published"


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spectral-pruning", "fedcorr", "fedelc", "fedned"])
def test_with_right_labels_no_site_is_accused_and_all_train(method, right_labels, tmp_path):
    sites = run_over_network(right_labels, tmp_path / "run", method, rounds=5, **CONFIRMED)["sites"]

    assert [(site["flagged"], site["edits"]) for site in sites.values()] == [(False, 0)] * 3
    assert all(line["site_loss"].keys() == sites.keys() for line in lines(tmp_path / "run/metrics.jsonl"))


@pytest.mark.slow
def test_the_site_that_the_check_flags_is_corrected_by_the_method(federation, tmp_path):
    sites = run_over_network(federation, tmp_path / "run", "fedcorr", rounds=6, **CONFIRMED)["sites"]

    truth = score_run(federation, tmp_path / "run", sites)
    assert [name for name, site in sites.items() if site["flagged"]] == truth["noisy_sites"]
    assert min(truth["recovery"], truth["precision"]) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "sage"])
def test_the_head_classifies_before_any_training(method, right_labels, tmp_path):
    settings = {"backbone": "resnet18", "image_size": 48, "rounds": 1, "learning_rate": 1e-12, "threads": 1}
    summary = octfl.simulate(right_labels, out=tmp_path / "run", method=method, engine="local", **settings)

    assert summary["privacy"]["secure_aggregation"]
    assert summary["test"]["accuracy"] > 0.6  # chance is 0.25


def test_the_rate_decays_to_a_tenth():
    _, settings = configure("fedavg", None, {"rate_decay": 0.5})
    assert [settings.learning_rate_in(n) for n in (0, 1, 3, 9)] == pytest.approx([1e-3, 1e-3, 2.5e-4, 1e-4])


@pytest.mark.parametrize("method", ["fedavg", "cafedcl", "rofl", "fedcorr", "fedsir"])
def test_a_job_of_format_1_keeps_its_recipe(method):
    stored = upgrade_job({"method": method})
    del stored["method"]
    settings = find_settings(method)(**stored).model_dump()

    old = {"rounds": 20, "image_size": 80, "frozen_stages": 0, "rate_decay": 1, "closed_form_head": False}
    old |= {"identify": "published", "forget_by_class": False, "warm_up_share": 0.1}
    assert {name: settings.get(name, value) for name, value in old.items()} == old
