"""A site with few labels, or none, in a run of a method that needs them."""

import shutil

import pytest

import octfl
from tests.support import TINY, lay_out, lines, run_over_network, without_labels

pytestmark = pytest.mark.usefixtures("tiny_network")


@pytest.fixture
def fed(phantoms, tmp_path):
    """Site a has labels, b has two, and c is a plain folder of pictures."""
    fed = lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 6, "NORMAL": 6} for site in "abc"})
    without_labels(fed / "b", keep=1)
    for picture in list(fed.glob("c/*/*")):
        picture.rename(fed / "c" / picture.name)
    return fed


@pytest.mark.slow
def test_it_sits_out_and_the_model_is_the_other_sites(fed, tmp_path):
    run, options = tmp_path / "run", {"method": "fedavg", "engine": "local", **TINY}
    octfl.simulate(fed, out=run, rounds=1, **options)
    summary = octfl.simulate(fed, out=run, rounds=2, resume=True, **options)
    alone = shutil.copytree(fed, tmp_path / "alone", ignore=shutil.ignore_patterns("b", "c"))
    octfl.simulate(alone, out=tmp_path / "other", rounds=2, **options)

    assert (run / "model/model.safetensors").read_bytes() == (tmp_path / "other/model/model.safetensors").read_bytes()
    assert ([site["samples"] for site in summary["sites"].values()], summary["missing"]) == ([12, 12, 12], [])
    assert [note for note in summary["notes"] if note.startswith("b, c sat out")]
    assert "b, c sat out" in (run / "report.html").read_text(encoding="utf-8")
    assert not list(run.glob("sites/*/errors.log"))
    octfl.verify_audit(run / "sites/c", heads=run / "audit-heads.jsonl", labels=True)


def test_it_trains_once_people_have_graded_enough_of_its_scans(fed, tmp_path):
    states = tmp_path / "states"
    run_over_network(fed, tmp_path / "first", "fedavg", rounds=1, states=states)
    for site, count in (("b", 3), ("c", 4)):
        for row in [row for row in octfl.export_labels(states / site) if row.label is None][:count]:
            octfl.decide(states / site, row.file, "relabel", label="CNV", by="Ann", reason="Graded.")
    run_over_network(fed, tmp_path / "second", "fedavg", rounds=1, states=states, secure_aggregation=False)

    assert lines(tmp_path / "second/metrics.jsonl")[0]["site_share"] == pytest.approx({"a": 12 / 17, "b": 5 / 17})


def test_a_run_needs_some_labels_and_cannot_trust_a_site_without(fed, tmp_path):
    with pytest.raises(octfl.InputError, match="'trusted_sites' names 'c', which has too few labels"):
        run_over_network(fed, tmp_path / "trusting", "fedavg", trusted_sites=["c"])
    with pytest.raises(octfl.InputError, match=r"without labels \(b, c\) do not count"):
        run_over_network(fed, tmp_path / "strict", "fedavg", min_sites=2)
    shutil.rmtree(fed / "a")
    with pytest.raises(octfl.InputError, match="No site has enough labelled scans"):
        run_over_network(fed, tmp_path / "bare", "sage")


def test_class_folders_taken_for_sites_are_still_refused(phantoms, tmp_path):
    with pytest.raises(octfl.InputError, match="run 'octfl data split' first"):
        octfl.simulate(phantoms, out=tmp_path / "run", method="sage", engine="local", **TINY)
