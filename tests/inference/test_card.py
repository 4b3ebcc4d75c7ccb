"""The model card carries every qualification of its run."""

import shutil

import pytest

import octfl
from octfl.inference.card import model_card
from octfl.models.saved import load_model
from tests.support import lay_out

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(phantoms, tmp_path_factory):
    """A run with a class too rare to learn, and a test set that is a copy of a site."""
    folder = tmp_path_factory.mktemp("card")
    holdings = {"CNV": 8, "NORMAL": 8}
    fed = lay_out(phantoms, folder / "fed", {"aachen": holdings | {"DME": 2}, "bergen": holdings, "cork": holdings})
    shutil.copytree(fed / "bergen", fed / "test")
    octfl.simulate(fed, out=folder / "run", method="concord-fast", engine="local", check_backbone="resnet18-lite")
    return folder / "run"


def test_the_card_opens_with_the_runs_warnings_and_gives_every_sites_score_without_its_name(run):
    card = model_card(load_model(run), "")

    top, _, rest = card.partition("## The model")
    assert "DME, so the model has not learnt it" in top
    assert "The test set has no DME" in top
    assert "The test set overlaps the training data" in rest
    assert rest.count("on each patient left out of the fit") == 3
    assert not any(site in card for site in ("aachen", "bergen", "cork"))


def test_the_warnings_stay_with_a_model_that_is_copied_alone(run, tmp_path):
    card = model_card(load_model(shutil.copytree(run / "model", tmp_path / "model")), "")

    assert "DME, so the model has not learnt it" in card
    assert "accuracy" not in card.partition("## Privacy")[0]
