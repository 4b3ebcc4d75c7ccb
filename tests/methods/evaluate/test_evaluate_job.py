"""The job `evaluate`, and a training run's own evaluation, against `octfl evaluate` on the same scans in one place."""

import csv
import json
import shutil

import numpy as np
import pytest

import octfl
from octfl.federation.privacy.gate import leaves
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import decode
from octfl.storage.files import save_csv
from tests.support import TINY, lay_out, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
TRAINING = {"a": {"CNV": 24, "NORMAL": 24}, "b": {"DME": 24, "NORMAL": 24}}
QUICK = {"weights": "none", "prepare": "paper", "rounds": 1}


def evaluate_job(federation, out, model, **settings):
    return octfl.simulate(federation, out=out, method="evaluate", engine="local", model=str(model), **settings)


@pytest.fixture(scope="module")
def study(phantoms, tmp_path_factory):
    """Sites a and b train `run`. Site c joins them in `all`, with its own name for DME and a class that is new."""
    folder = tmp_path_factory.mktemp("study")
    everyone = lay_out(phantoms, folder / "all", TRAINING | {"c": {"CNV": 20, "DME": 20, "DRUSEN": 10}})
    (everyone / "c/DME").rename(everyone / "c/oedema")
    for site in TRAINING:
        shutil.copytree(everyone / site, folder / "two" / site)
    settings = TINY | QUICK | {"holdback": 0.5, "referable": ["CNV", "dme"], "threshold_share": 0.5}
    octfl.simulate(
        folder / "two", out=folder / "run", method="fedavg", engine="local", class_map={"oedema": "DME"}, **settings
    )
    return folder


def held_back_files(run, site):
    return [row.file for row in octfl.export_labels(run / "sites" / site, held_back=True)]


def in_one_place(study, out, sites):
    """What `octfl evaluate` makes of the sites' scans that the model has not seen."""
    for site in sites:
        files = [path.relative_to(study / "all" / site) for path in (study / "all" / site).glob("*/*.png")]
        if site in TRAINING:
            files = held_back_files(study / "run", site)
        for file in files:
            target = out / str(file).replace("oedema", "DME")
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(study / "all" / site / file, target)
    return octfl.evaluate(study / "run", out, device="cpu")


def assert_same_scores(pooled, central):
    assert set(central) == set(pooled)
    assert (pooled["confusion"], pooled["patients"]) == (central["confusion"], central["patients"])
    found = dict(leaves(pooled))
    for name, value in leaves(central):
        if not name.startswith(("notes", "calibration.reliability", "referral.roc")):
            assert found[name] == pytest.approx(value, abs=0.01 if "calibration" in name else 0.005), name


def test_the_job_scores_the_unseen_patients_as_they_would_be_scored_in_one_place(study, tmp_path):
    summary = evaluate_job(study / "all", tmp_path / "out", study / "run")

    evaluation = summary["evaluation"]
    assert evaluation["bases"] == {"a": "held_back", "b": "held_back", "c": "external"}
    assert [scores["samples"] for scores in evaluation["sites"].values()] == [24, 24, 50]
    assert evaluation["pooled"]["unknown_classes"] == ["DRUSEN"]
    assert evaluation["pooled"]["referral"]["referable"] == ["CNV", "DME"]
    assert_same_scores(evaluation["pooled"], in_one_place(study, tmp_path / "pooled", "abc"))
    assert_same_scores(evaluation["sites"]["c"], in_one_place(study, tmp_path / "c", "c"))
    with (tmp_path / "out/tables/evaluation-confusion.csv").open() as table:
        assert list(csv.reader(table))[-1] == [
            "DRUSEN",
            *map(str, evaluation["pooled"]["confusion"]["DRUSEN"].values()),
        ]


def model_with_map(study, folder, class_map):
    """A copy of the study's model, as if it had been trained with that `class_map`."""
    model = shutil.copytree(study / "run/model", folder)
    record = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(record | {"class_map": class_map}))
    return model


def test_a_model_keeps_its_class_map_and_is_scored_by_it_also_on_coarse_labels(study, tmp_path):
    assert json.loads((study / "run/model/model.json").read_text())["class_map"] == {"oedema": "DME"}
    site = shutil.copytree(study / "all/c", tmp_path / "fed/c")
    (site / "CNV").rename(site / "wet")
    shutil.copytree(study / "all/a/NORMAL", site / "NORMAL")
    model = model_with_map(study, tmp_path / "model", {"oedema": "DME", "Wet": ["CNV", "DME"], "DRUSEN": None})

    pooled = evaluate_job(tmp_path / "fed", tmp_path / "out", model)["evaluation"]["pooled"]
    central = octfl.evaluate(model, site, device="cpu")

    assert_same_scores(pooled, central)
    assert evaluate_job(tmp_path / "fed", tmp_path / "out", model, resume=True)["evaluation"]["pooled"] == pooled
    sizes = {name: found["samples"] for name, found in pooled["classes"].items()}
    assert (sizes, pooled["unlabelled"]) == ({"CNV": 0, "DME": 20, "NORMAL": 24, "Wet": 20}, 10)
    assert (pooled["coarse_labels"], pooled["unknown_classes"]) == ({"Wet": ["CNV", "DME"]}, [])
    assert "leaves out (DRUSEN)" in " ".join(central["notes"])
    assert "Wet counts as right if the answer is CNV or DME" in (tmp_path / "out/report.html").read_text()


def test_the_jobs_class_map_outranks_the_models_and_coarse_labels_alone_can_be_scored(study, tmp_path, cli):
    shutil.copytree(study / "all/c/oedema", tmp_path / "fed/c/oedema")
    class_map = {"oedema": ["CNV", "DME"]}

    summary = evaluate_job(tmp_path / "fed", tmp_path / "out", study / "run", class_map=class_map)
    printed = cli("evaluate", model_with_map(study, tmp_path / "model", class_map), tmp_path / "fed/c")

    pooled = summary["evaluation"]["pooled"]
    assert (pooled["classes"]["oedema"]["samples"], pooled["calibration"]["expected_calibration_error"]) == (20, None)
    assert (tmp_path / "out/tables/calibration-overall.csv").exists()
    assert f"accuracy {pooled['accuracy']:.1%}" in " ".join(printed.out.split())


def test_a_training_run_is_scored_on_its_test_set_and_tunes_its_threshold_on_other_patients(study, tmp_path):
    summary = json.loads((study / "run/summary.json").read_text())

    assert_same_scores(summary["evaluation"]["pooled"], in_one_place(study, tmp_path, "ab"))
    assert [site["score"]["samples"] for site in summary["sites"].values()] == [24, 24]
    referral = summary["evaluation"]["pooled"]["referral"]
    assert referral["target_sensitivity"] == 0.95
    rows = octfl.predict(study / "run", tmp_path, device="cpu").rows
    referred = [row.refer for row in rows if not row.file.startswith("NORMAL")]
    assert np.mean(referred) == pytest.approx(referral["sensitivity"])


def test_the_sites_scores_less_the_pooled_rows_do_not_give_a_small_class(phantoms, tmp_path):
    held_back = {"a": {"CNV": 3, "NORMAL": 4, "DME": 1}, "b": {"CNV": 3, "NORMAL": 4}}
    lay_out(phantoms, tmp_path / "fed", {site: dict.fromkeys(["CNV", "DME", "NORMAL"], 10) for site in held_back})
    for site, sizes in held_back.items():
        rows = [
            (f"{kind.name}/{path.name}", kind.name, "test" if number < sizes.get(kind.name, 0) else "train")
            for kind in (tmp_path / "fed" / site).iterdir()
            for number, path in enumerate(sorted(kind.iterdir()))
        ]
        save_csv(tmp_path / "fed" / site / "labels.csv", [("file", "label", "split"), *rows])

    summary = run_over_network(tmp_path / "fed", tmp_path / "run", "fedavg", **QUICK)

    assert [site["score"]["samples"] for site in summary["sites"].values()] == [8, 7]
    pooled = summary["evaluation"]["pooled"]
    assert {name: found["samples"] for name, found in pooled["classes"].items()} == {"CNV": 0, "DME": 0, "NORMAL": 8}
    assert pooled["partial"]


def test_two_models_are_compared_on_the_patients_that_neither_has_seen(study, tmp_path):
    other = tmp_path / "other"
    octfl.simulate(study / "two", out=other, method="fedavg", engine="local", holdback=0.5, seed=1, **TINY, **QUICK)

    summary = evaluate_job(study / "two", tmp_path / "out", other, compare_with=str(study / "run"))

    first = summary["evaluation"]["pooled"]
    comparison = summary["evaluation"]["comparison"]
    both = [set(held_back_files(other, site)) & set(held_back_files(study / "run", site)) for site in TRAINING]
    assert first["samples"] == comparison["scores"]["samples"] == sum(map(len, both)) < 48
    differences = comparison["differences"]
    assert differences["accuracy"] == pytest.approx(first["accuracy"] - comparison["scores"]["accuracy"], abs=1e-6)
    aucs = [scores["classes"]["CNV"]["auc"] for scores in (first, comparison["scores"], differences)]
    assert aucs[0] - aucs[1] == pytest.approx(aucs[2], abs=1e-6)
    assert "Two models on the same patients" in (tmp_path / "out/report.html").read_text()


def test_a_site_that_cannot_tell_whom_the_model_saw_scores_nobody(study, tmp_path):
    model = shutil.copytree(study / "run/model", tmp_path / "model")

    assert list(evaluate_job(study / "all", tmp_path / "out", model)["evaluation"]["sites"]) == ["c"]
    with pytest.raises(octfl.InputError, match="--sites-from"):
        evaluate_job(study / "two", tmp_path / "none", model)


def test_a_renamed_site_is_told_from_a_new_one(study, tmp_path):
    shutil.copytree(study / "all/a", tmp_path / "fed/renamed")
    shutil.copytree(study / "all/c", tmp_path / "fed/c")

    notes = evaluate_job(tmp_path / "fed", tmp_path / "out", study / "run")["notes"]

    assert [note[:48] for note in notes if "flatter" in note] == ["renamed holds 24 scans that the model saw at a, "]


def test_referable_classes_are_checked_before_training(study, tmp_path):
    with pytest.raises(octfl.InputError, match="'CNB', which is not a class"):
        run_over_network(study / "two", tmp_path / "run", "fedavg", referable=["CNB"], **QUICK)


def test_histograms_leave_only_masked_and_a_lost_site_costs_a_run_only_its_pooled_scores(study, tmp_path):
    sent = []

    def lose_b_at_the_last_sum(site, message, deliver):
        step = decode(message, Request).step
        answer = deliver(message)
        if step == "rank_scores":
            sent.append(decode(answer, Response).body)
        return None if (site, step) == ("b", "tally_groups") else answer

    summary = run_over_network(
        study / "two", tmp_path / "run", "fedavg", fault=lose_b_at_the_last_sum, holdback=0.5, **QUICK
    )

    assert [body["clear"] for body in sent] == [{}] * 4
    assert np.mean(sent[0]["masked"] + sent[1]["masked"] == 0) < 0.01  # even their total is sealed
    assert (summary["evaluation"], summary["missing"]) == (None, [])
    assert summary["sites"]["b"]["score"]["basis"] == "held_back"


def with_sexes(source, target, sexes, *, allowed=True):
    """Copy a site, and deal the `sexes` to the scans of each class in turn."""
    shutil.copytree(source, target)
    rows = [
        (f"{kind.name}/{path.name}", kind.name, sex)
        for kind in sorted(target.iterdir())
        for path, sex in zip(sorted(kind.iterdir()), sexes, strict=True)
    ]
    save_csv(target / "labels.csv", [("file", "label", "Sex"), *rows])
    if allowed:
        (target / "reading.yaml").write_text("subgroups: [sex]\n")


@pytest.mark.parametrize(
    ("at_x", "at_y", "allowed", "shown"),
    [
        (["F"] * 21 + ["M"] * 3, ["female"] * 21 + ["male"] * 3, True, {"F": 42, "M": 6}),
        (["F"] * 12 + ["M"] * 12, ["female"] * 10 + ["male"] * 14, True, {"F": 44, "M": 52}),
        (["F"] * 13 + ["M"] * 10 + ["Jo Bloggs"], ["F"] * 24, False, {"F": 26}),
        (["F"] * 13 + ["M"] * 10 + [""], ["1"] * 18 + [""] * 6, True, {"1": 36, "F": 26}),
    ],
)
def test_subgroups_withhold_small_cells_and_whatever_would_give_them_away(study, tmp_path, at_x, at_y, allowed, shown):
    with_sexes(study / "all/a", tmp_path / "fed/x", at_x)
    with_sexes(study / "all/b", tmp_path / "fed/y", at_y, allowed=allowed)

    summary = evaluate_job(tmp_path / "fed", tmp_path / "out", study / "run", subgroups=["sex"], keep_messages=True)

    found = summary["evaluation"]["subgroups"]["sex"]
    assert {value: scores["samples"] for value, scores in found.items()} == shown
    assert not [path for path in (tmp_path / "out").glob("sites/*/outbox/*/*") if b"Bloggs" in path.read_bytes()]
