"""`concord-fast` with scans that have no label, and a site that has none."""

import csv
import io
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import octfl
from octfl.experiments.split.truth import read_truth
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.methods.concord.unlabelled.ranking import grading_order, surest
from octfl.methods.configuration import configure
from tests.support import lay_out, lines, run_over_network, without_labels

pytestmark = pytest.mark.usefixtures("unsynced")
P = np.array([[0.5, 0.45, 0.05], [0.05, 0.95, 0], [0.4, 0.3, 0.3], [0.01, 0, 0.99], [0.7, 0.3, 0]])
SMALL = {"min_class_count": 3}
POLICIES = {"site-1": SMALL | {"label_edits": "never"}, "site-2": SMALL | {"label_edits": "review"}, "all": SMALL}


def test_only_sure_guesses_are_proposed_and_the_surest_come_first():
    assert surest(P, np.arange(5), np.ones(5, bool)).tolist() == [3, 1]
    assert surest(P, np.arange(5), np.arange(5) != 3).tolist() == [1]
    assert surest(P[[3, 3, 1]], np.array([0, 0, 1]), np.ones(3, bool)).tolist() == [0, 2, 1]


def test_the_narrowest_margin_is_graded_first_and_each_patient_has_a_turn():
    none, patients = np.arange(0), np.array([7, 3, 7, 3, 5])
    assert grading_order(P, np.arange(5), none).tolist() == [0, 2, 4, 1, 3]
    assert grading_order(P, patients, none).tolist() == [0, 4, 1, 2, 3]
    assert grading_order(P, patients, np.array([3, 1])).tolist() == [0, 4, 2, 1, 3]
    assert grading_order(P[:0], none, none).tolist() == []


def test_a_new_run_uses_them_but_not_a_private_run():
    private = {"epsilon": 4, "classes": ["CNV", "DME"]}
    assert configure("concord-fast", None, {})[1].use_unlabelled
    assert not configure("concord-fast", None, private)[1].use_unlabelled
    assert not configure("concord-fast", None, private | {"use_unlabelled": True})[1].use_unlabelled


def fit(fed, out, **settings):
    return run_over_network(fed, out, "concord-fast", check_backbone="resnet18-lite", **{"site": POLICIES} | settings)


@pytest.fixture(scope="module")
def fed(phantoms, tmp_path_factory):
    """Two sites with labels for most patients, and site-3 with none."""
    fed = tmp_path_factory.mktemp("unlabelled") / "fed"
    octfl.split_data(phantoms, out=fed, sites=3, alpha=100, noisy_share=0, labelled_share=0.7)
    without_labels(fed / "site-3")
    return fed


@pytest.fixture(scope="module")
def run(fed):
    summary = fit(fed, fed.with_name("run"))
    assert summary["missing"] == []
    return fed.with_name("run"), summary


def head(run):
    return {name: array for name, array in load_file(run / "model/model.safetensors").items() if "head." in name}


@pytest.mark.slow
def test_its_surest_labels_are_right_and_only_proposed_under_every_policy(fed, run):
    (folder, summary), truth = run, read_truth(fed)
    for site, found in summary["sites"].items():
        state = folder / "sites" / site
        offered = [entry for entry in octfl.audit_entries(state) if entry["action"] == "propose"]
        assert len(offered) > 3
        assert found["proposals"] == (0 if site == "site-1" else len(offered))
        assert np.mean([entry["new"] == truth[site, entry["file"], 1] for entry in offered]) > 0.9
        assert {entry["old"] for entry in offered} == {None}
        assert all(row.label == row.original_label for row in octfl.export_labels(state))
        octfl.verify_audit(state, heads=folder / "audit-heads.jsonl", labels=True)
    assert octfl.evaluate(folder, fed / "test")["accuracy"] > 0.85


@pytest.mark.slow
def test_the_list_to_grade_shrinks_as_a_person_decides(run, tmp_path, cli):
    state = shutil.copytree(run[0] / "sites/site-3", tmp_path / "state")
    first, *rest = listed = octfl.scans_to_grade(state)
    octfl.decide(state, first.scan, "relabel", label="CNV", by="Ann", reason="Graded.")

    printed = list(csv.DictReader(io.StringIO(cli("labels", "to-grade", state).out)))
    assert [scan.rank for scan in listed] == list(range(1, len(listed) + 1))
    assert len(listed) + run[1]["sites"]["site-3"]["proposals"] == run[1]["sites"]["site-3"]["samples"]
    assert [(row["rank"], row["file"]) for row in printed] == [(str(scan.rank), scan.file) for scan in rest]


@pytest.mark.slow
def test_with_every_unlabelled_scan_excluded_the_model_is_that_of_the_labelled_ones(fed, run, tmp_path):
    states = shutil.copytree(run[0] / "sites", tmp_path / "states")
    for state in states.iterdir():
        for row in octfl.export_labels(state):
            if row.label is None:
                octfl.decide(state, row.file, "exclude", by="Ann", reason="Ungradable.")
    excluded = fit(fed, tmp_path / "excluded", states=states)
    alone = fit(fed, tmp_path / "alone", use_unlabelled=False)

    np.testing.assert_equal(head(tmp_path / "excluded"), head(tmp_path / "alone"))
    assert not np.allclose(head(run[0])["head.coefficients"], head(tmp_path / "alone")["head.coefficients"])
    assert not any(site["proposals"] for summary in (excluded, alone) for site in summary["sites"].values())


@pytest.mark.slow
def test_a_run_that_stops_after_the_offers_resumes_and_logs_none_twice(fed, run, tmp_path):
    def interrupt(site, message, deliver):
        answer = deliver(message)
        if (site, decode(message, Request).step) == ("site-3", "offer_guesses"):
            raise KeyboardInterrupt
        return answer

    with pytest.raises(KeyboardInterrupt):
        fit(fed, tmp_path / "run", fault=interrupt)
    fit(fed, tmp_path / "run")

    def findings(folder):
        return [(e["action"], e["file"], e["new"]) for e in octfl.audit_entries(folder / "sites/site-3") if e["scan"]]

    assert findings(tmp_path / "run") == findings(run[0])
    np.testing.assert_equal(head(tmp_path / "run"), head(run[0]))


@pytest.mark.slow
def test_a_site_without_labels_that_is_lost_leaves_the_model_of_the_others(fed, tmp_path):
    def drop(site, message, deliver):
        return None if (site, decode(message, Request).step) == ("site-3", "count_unlabelled") else deliver(message)

    others = shutil.copytree(fed, tmp_path / "fed", ignore=shutil.ignore_patterns("site-3"))
    summary = fit(fed, tmp_path / "lost", fault=drop)
    fit(others, tmp_path / "without")

    assert [(absence["round"], absence["site"]) for absence in summary["missing"]] == [(0, "site-3")]
    np.testing.assert_equal(head(tmp_path / "lost"), head(tmp_path / "without"))
    assert not summary["sites"]["site-3"]["proposals"]


@pytest.mark.slow
def test_under_masks_no_sum_leaves_in_the_clear_and_a_withdrawn_patient_is_not_guessed(phantoms, tmp_path):
    fed, states = (
        lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 9, "NORMAL": 9} for site in "abcde"}),
        tmp_path / "s",
    )
    bare = without_labels(fed / "d", keep=5) + without_labels(fed / "e")
    run_over_network(fed, tmp_path / "first", "fedavg", states=states, rounds=1)
    octfl.withdraw_patient(states / "e", patient=bare[-1].split("-")[1], by="Ann")
    summary = fit(fed, tmp_path / "run", states=states)

    assert (summary["privacy"]["secure_aggregation"], summary["missing"]) == (True, [])
    assert f"The model also learnt from {len(bare) - 1} unlabelled scans, by its own guesses." in summary["notes"]
    assert summary["sites"]["e"]["proposals"] + len(octfl.scans_to_grade(states / "e")) == 17
    sent = [line for line in lines(states / "e/messages.jsonl") if line["step"] in ("embed_unlabelled", "sum_guesses")]
    assert {name for line in sent for name in line["fields"] if name.startswith("body.")} == {"body.masked"}


@pytest.mark.slow
def test_one_site_with_labels_is_enough_and_is_judged(fed, tmp_path):
    fed = shutil.copytree(fed, tmp_path / "fed", ignore=shutil.ignore_patterns("site-2"))
    summary = fit(fed, tmp_path / "run", classes=["CNV", "DME", "DRUSEN", "NORMAL", "RVO"])

    assert [site["verdict"] is None for site in summary["sites"].values()] == [False, True]
    offered = [entry for entry in octfl.audit_entries(tmp_path / "run/sites/site-3") if entry["action"] == "propose"]
    assert {"has not learnt RVO" in entry["reason"] for entry in offered} == {True}
    assert octfl.evaluate(tmp_path / "run", fed / "test")["accuracy"] > 0.8


@pytest.mark.slow
def test_whole_eyes_and_unlabelled_eyes_stand_in_one_run(phantoms, tmp_path):
    options = {"sites": 2, "alpha": 100, "noisy_share": 0, "cases": 4, "labelled_share": 0.7}
    split = octfl.split_data(phantoms, out=tmp_path / "fed", **options)
    summary = fit(tmp_path / "fed", tmp_path / "run", site={"all": {"min_class_count": 2}})

    assert (summary["missing"], [site["edits"] for site in summary["sites"].values()]) == ([], [0, 0])
    for name, site in summary["sites"].items():
        rows = octfl.export_labels(state := tmp_path / "run/sites" / name)
        assert len({row.file.split("/")[0] for row in rows if row.label is None}) == split[name].unlabelled > 0
        assert site["proposals"] + len(octfl.scans_to_grade(state)) == sum(row.label is None for row in rows)


@pytest.mark.slow
def test_scans_unlike_any_labelled_one_are_listed_and_get_no_proposal(fed, tmp_path):
    fed = shutil.copytree(fed, tmp_path / "fed")
    for path in fed.glob("site-3/*/*.png"):
        Image.open(path).transpose(Image.Transpose.TRANSPOSE).save(path)
    odd = fit(fed, tmp_path / "run")["sites"]["site-3"]

    assert (odd["proposals"], len(octfl.scans_to_grade(tmp_path / "run/sites/site-3"))) == (0, odd["samples"])
