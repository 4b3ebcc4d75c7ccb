"""Judging and training on cases: worked values, and whole runs on volumes of phantoms."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.optimize import approx_fprime
from scipy.special import log_softmax

import octfl
from octfl.audit.identity import read_cases, read_index
from octfl.audit.targets import read_targets
from octfl.common.errors import InputError
from octfl.common.seeds import stream
from octfl.data.phantoms import write_phantoms
from octfl.federation.protocol.statistics import Aggregate
from octfl.methods.label_check.case_calibration import case_derivatives, next_calibration
from octfl.methods.label_check.cases import Cases
from octfl.storage.files import save_csv
from tests.support import dicom, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
EVEN = np.log([0.5, 0.5])


def test_single_scans_pass_through_and_a_case_gets_the_logits_of_its_most_suspicious_slices():
    logits = np.log([[0.3, 0.7], *[[0.1, 0.9]] * 4, [0.8, 0.2]])
    found = Cases(np.array([7, 3, 3, 3, 3, 3]), np.zeros(6, dtype=int), 1).logits(logits, EVEN, None)
    assert found[0].tolist() == logits[0].tolist()
    np.testing.assert_allclose(np.exp(found[1] - EVEN), [0.8, 0.2], atol=0.001)


def test_without_a_healthy_class_slices_are_averaged_and_keep_their_cases_label():
    cases, looks = Cases(np.zeros(2, dtype=int), np.zeros(2, dtype=int), None), np.log([[0.1, 0.9], [0.7, 0.3]])
    np.testing.assert_allclose(np.exp(cases.logits(looks, EVEN, None)), [[0.4, 0.6]], atol=1e-5)
    assert cases.targets(looks, np.array([[1.0, 0]])).tolist() == [[1, 0]] * 2


def test_a_slice_of_a_diseased_case_gets_a_posterior_and_one_of_a_healthy_case_is_healthy():
    cases, looks = (
        Cases(np.zeros(3, dtype=int), np.zeros(3, dtype=int), 1),
        np.log([[0.1, 0.9], [0.8, 0.2], [0.5, 0.5]]),
    )
    # The prior is 5 to 12 for the disease, so 0.5 / (0.5 + 10.8) and 5/17. The most suspicious slice surely shows it.
    np.testing.assert_allclose(cases.targets(looks, np.array([[1.0, 0]]))[:, 0], [5 / 113, 1, 5 / 17])
    np.testing.assert_allclose(cases.targets(looks, np.array([[0.5, 0.5]]))[:, 0], [5 / 226, 1 / 2, 5 / 34])
    assert [cases.drivers(looks, np.array([label])).tolist() for label in (0, 1)] == [[1, 1, 1]] * 2


def test_a_slice_with_another_label_has_left_its_case():
    assert Cases(np.zeros(3, dtype=int), np.array([0, 1, 0]), 1).of_scan.tolist() == [0, 1, 0]


def test_the_calibrations_derivatives_are_those_of_its_loss():
    rng = stream(0)
    terms, weights, diagnoses = rng.normal(size=(8, 2, 4)), rng.normal(size=4), np.eye(2)[[0, 1] * 4]

    def loss(at):
        return -np.vdot(diagnoses, log_softmax(terms @ at, axis=1))

    found = case_derivatives(terms, weights, diagnoses)
    np.testing.assert_allclose(found[:, 0], approx_fprime(weights, loss), atol=1e-5)
    hessian = approx_fprime(weights, lambda at: case_derivatives(terms, at, diagnoses)[:, 0])
    np.testing.assert_allclose(found[:, 1:], hessian, atol=1e-5)


def test_few_cases_leave_the_scores_uncalibrated_and_many_keep_them_from_being_blurred():
    def total(count):
        return Aggregate(count=count, values=np.column_stack([[99, 99, 0, 0], np.eye(4)]))

    assert next_calibration(None, total(19)) is None
    assert next_calibration(None, total(100)).tolist() == [1, 0.5, 0, 0]
    assert next_calibration(None, total(60)).tolist() == [0.6, 0.3, 0, 0]


def write_volume(path, slices):
    first, *rest = (Image.open(file) for file in slices)
    first.save(path, save_all=True, append_images=rest)


@pytest.fixture(scope="module")
def mixed(federation, tmp_path_factory):
    """The usual federation, with six volumes of 15 slices at its noisy site. `missed.tif` is recorded as healthy."""
    fed = shutil.copytree(federation, tmp_path_factory.mktemp("mixed") / "fed")
    spare = {folder.name: iter(sorted(folder.iterdir())) for folder in (fed / "test").iterdir() if folder.is_dir()}
    truth = (fed / "truth.csv").read_text().splitlines()[1:]
    site = fed / next(site for site, file, _, true in (row.split(",") for row in truth) if not file.startswith(true))
    volumes = {
        "healthy-1": ("NORMAL", "CNV", 0),
        "healthy-2": ("NORMAL", "CNV", 2),
        "healthy-3": ("NORMAL", "DME", 2),
        "small": ("CNV", "CNV", 3),
        "half": ("DRUSEN", "DRUSEN", 7),
        "missed": ("NORMAL", "DME", 7),
    }
    with (site / "labels.csv").open("a") as table:
        for name, (label, lesion, count) in volumes.items():
            healthy = next(spare["NORMAL"])
            write_volume(site / f"{name}.tif", [healthy] * 4 + [next(spare[lesion])] * count + [healthy] * (11 - count))
            table.write(f"{name}.tif,{label},{name},\n")
    shutil.rmtree(fed / "test")
    return site


def volume_labels(state):
    found = {}
    for row in octfl.export_labels(state):
        if row.file.endswith(".tif"):
            found.setdefault(row.file, []).append(row.label)
    return found


def findings(state):
    return [
        entry for entry in octfl.audit_entries(state) if entry["actor_type"] == "method" and "case" in entry["detail"]
    ]


@pytest.mark.slow
def test_among_single_scans_the_one_wrong_case_changes_whole_and_is_reverted_whole(mixed, tmp_path):
    summary = run_over_network(mixed.parent, tmp_path / "run", "label-check")

    state = tmp_path / "run/sites" / mixed.name
    edits, index = [entry for entry in findings(state) if entry["action"] == "edit"], read_index(state)
    ((case, driver),) = {(entry["detail"]["case"], entry["detail"]["driver"]) for entry in edits}
    assert [entry["scan"] for entry in edits] == read_cases(state)[case]
    assert (volume_labels(state)["missed.tif"], index[driver][0]) == (["DME"] * 15, "missed.tif")
    assert 5 <= index[driver][1] <= 11
    assert any("took NORMAL for the healthy class" in note for note in summary["notes"])

    assert octfl.revert_edits(state, by="A. Tester", reason="a test", entry=edits[3]["seq"]).edits == 15
    assert volume_labels(state)["missed.tif"] == ["NORMAL"] * 15


def test_a_wrong_healthy_class_stops_the_run(mixed, tmp_path):
    with pytest.raises(InputError, match="'healthy_class' is 'well'"):
        run_over_network(mixed.parent, tmp_path / "run", "label-check", healthy_class="well")


@pytest.mark.slow
def test_a_method_that_takes_slices_says_so(mixed, tmp_path):
    (note,) = run_over_network(mixed.parent, tmp_path / "run", "fedavg", rounds=1)["notes"]
    assert note.startswith(f"At {mixed.name}, slices have the label of a whole volume or eye. fedavg takes each slice")
    assert "volume_rule" not in json.loads((tmp_path / "run/model/model.json").read_text())


KINDS = ["CNV", "DME", "NORMAL"]
EYES, WRONG = 12, 5


def as_tiffs(site, eyes):
    for i, (_, slices) in enumerate(eyes):
        write_volume(site / f"{i}.tif", slices)
    return [("file", "label", "patient"), *((f"{i}.tif", label, f"p{i}") for i, (label, _) in enumerate(eyes))]


def as_dicom_volumes_in_class_folders(site, eyes):
    for i, (label, slices) in enumerate(eyes):
        (site / label).mkdir(exist_ok=True)
        volume = dicom(np.stack([Image.open(file) for file in slices]), PatientID=f"p{i}")
        volume.save_as(site / label / f"{i}.dcm", enforce_file_format=True)


def as_dicom_series_with_a_row_for_each_eye(site, eyes):
    rows = [(f"p{i}", "RL"[i % 2], label) for i, (label, _) in enumerate(eyes)]
    for i, ((patient, eye, _), (_, slices)) in enumerate(zip(rows, eyes, strict=True)):
        for k, file in enumerate(slices):
            tags = {"PatientID": patient, "ImageLaterality": eye, "SeriesInstanceUID": f"1.2.{i + 1}"}
            dicom(np.asarray(Image.open(file)), **tags).save_as(site / f"IM{i}-{k}", enforce_file_format=True)
    return [("patient", "eye", "label"), *rows]


def as_folders(site, eyes):
    for i, (_, slices) in enumerate(eyes):
        (site / f"eye{i}").mkdir()
        for k, file in enumerate(slices):
            shutil.copy(file, site / f"eye{i}/{k}.png")
    return [("file", "label", "patient"), *((f"eye{i}", label, f"p{i}") for i, (label, _) in enumerate(eyes))]


def write_eyes(phantoms, fed, wrong=0):
    """Four sites of 12 eyes, each stored in another way. Two thirds of a diseased eye's slices are healthy.

    No site has `min_class_count` eyes of a class. At site-1, `wrong` eyes have the next class's label.
    """
    spare = {kind: sorted((phantoms / kind).iterdir()) for kind in KINDS}

    def eye(i, shift=0):
        healthy, kind = spare["NORMAL"].pop(), KINDS[i % 3]
        lesion = [healthy] * 3 if kind == "NORMAL" else [spare[kind].pop(), *[spare[kind].pop()] * 2]
        return KINDS[(i + shift) % 3], [healthy] * 3 + lesion + [healthy] * 3

    writers = (as_tiffs, as_dicom_volumes_in_class_folders, as_dicom_series_with_a_row_for_each_eye, as_folders)
    for number, write in enumerate(writers, 1):
        (site := fed / f"site-{number}").mkdir(parents=True)
        if rows := write(site, [eye(i, number == 1 and i < wrong) for i in range(EYES)]):
            save_csv(site / "labels.csv", rows)
    write_phantoms(others := fed.with_name("others"), per_class=3, seed=1, classes=tuple(KINDS))
    spare = {kind: sorted((others / kind).iterdir()) for kind in KINDS}
    (fed / "test").mkdir()
    save_csv(fed / "test/labels.csv", as_tiffs(fed / "test", [eye(i) for i in range(3)]))
    return fed


@pytest.fixture(scope="module")
def eyes(phantoms, tmp_path_factory):
    return write_eyes(phantoms, tmp_path_factory.mktemp("eyes") / "fed")


def slice_labels(run, volume):
    return [row.label for row in octfl.predict(run, volume).rows]


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "masked"), [("apply", False), ("never", True)])
def test_right_diagnoses_draw_no_edit_and_the_model_learns_which_slices_show_them(policy, masked, eyes, tmp_path):
    run, site = tmp_path / "run", {"label_edits": policy} | ({} if masked else {"min_class_count": 2})
    summary = run_over_network(eyes, run, "concord-fast", site={"all": site}, secure_aggregation=masked)

    assert [(site["verdict"], site["edits"]) for site in summary["sites"].values()] == [("clean", 0)] * 4
    assert slice_labels(run, eyes / "test/1.tif")[:4] == ["NORMAL"] * 3 + ["DME"]
    assert [row.label for row in octfl.predict(run, eyes / "test", per_volume=True).rows] == KINDS
    assert json.loads((run / "model/model.json").read_text())["volume_rule"]["calibration"][0] != 1
    stored = [e["detail"]["sha256"] for e in octfl.audit_entries(run / "sites/site-1") if e["action"] == "targets"]
    tops = [read_targets(run / "sites/site-1", name)[:9].argmax(axis=1).tolist() for name in stored]
    assert tops == [[2, 2, 2, 0, 0, 0, 2, 2, 2]] * (policy == "apply")


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["apply", "review"])
def test_concord_does_not_teach_the_network_to_see_disease_in_healthy_slices(policy, eyes, tmp_path):
    run_over_network(eyes, tmp_path / "run", "concord", rounds=1, site={"all": {"label_edits": policy}})
    healthy = np.array([slice_labels(tmp_path / "run", eyes / f"site-1/{i}.tif") for i in (0, 1, 3, 4)]) == "NORMAL"
    assert healthy[:, 0].all()
    assert healthy[:, 3:5].mean() < 0.5


@pytest.mark.slow
def test_a_site_of_wrong_diagnoses_is_found_and_scored_by_case(phantoms, tmp_path):
    fed = write_eyes(phantoms, tmp_path / "fed", wrong=WRONG)
    rows = [("site-1", f"{i}.tif", frame, KINDS[i % 3]) for i in range(EYES) for frame in range(1, 10)]
    save_csv(fed / "truth.csv", [("site", "file", "frame", "true_label"), *rows])

    summary = octfl.simulate(fed, out=tmp_path / "run", method="concord-fast", engine="local")

    verdicts = [(site["verdict"], site["edits"]) for site in summary["sites"].values()]
    assert verdicts == [("noisy", 9 * WRONG), *[("clean", 0)] * 3]
    assert [summary["truth"][key] for key in ("wrong", "corrected", "precision")] == [WRONG, WRONG, 1]
    assert (summary["test_confusion"], summary["privacy"]["secure_aggregation"]) == (np.eye(3).tolist(), True)
