"""The whole check on OCTDL, the hardest of the data sets."""

import shutil

import numpy as np
import pytest
from PIL import Image

import octfl
from benchmarks.support.federations import COMMON_NAMES
from benchmarks.support.hospitals import Hospitals
from octfl.storage.files import save_csv

pytestmark = [pytest.mark.usefixtures("unsynced"), pytest.mark.real_scans]
MOST = {"AMD": 170, "NO": 130}


@pytest.fixture(scope="module")
def scans(octdl, tmp_path_factory):
    """All of the rarer classes, and the first patients of the two common ones."""
    data = tmp_path_factory.mktemp("octdl")
    for folder in (folder for folder in octdl.iterdir() if folder.is_dir()):
        (data / folder.name).mkdir()
        for path in sorted(folder.iterdir())[: MOST.get(folder.name)]:
            (data / folder.name / path.name).symlink_to(path)
    return data


def split(scans, out, rate):
    octfl.split_data(scans, out=out, sites=4, alpha=5, noisy_share=0.5, rate=rate, test_share=0)
    return out


def check(federation):
    return octfl.simulate(federation, out=federation.with_name("run"), method="label-check", engine="local")


def outcomes(summary):
    return [(site["verdict"], site["edits"]) for site in summary["sites"].values()]


def test_published_labels_are_left_alone_and_the_confused_classes_are_named(scans, tmp_path):
    summary = check(split(scans, tmp_path / "fed", 0))
    assert outcomes(summary) == [("clean", 0)] * 4
    assert any("DME and RVO" in note for note in summary["notes"])


def test_two_noisy_sites_are_found_and_corrected(scans, tmp_path):
    summary = check(split(scans, tmp_path / "fed", 0.4))
    assert [name for name, site in summary["sites"].items() if site["flagged"]] == summary["truth"]["noisy_sites"]
    assert (summary["truth"]["recovery"] > 0.6, summary["truth"]["precision"] > 0.85) == (True, True)


@pytest.mark.parametrize("turned", [1, 2])
def test_sites_of_sideways_scans_are_undetermined_and_told_why(turned, scans, tmp_path):
    fed = split(scans, tmp_path / "fed", 0)
    for path in fed.glob(f"site-[{5 - turned}-4]/*/*.jpeg"):
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path)

    summary = check(fed)

    assert outcomes(summary) == [("clean", 0)] * (4 - turned) + [("undetermined", 0)] * turned
    assert "upright" in summary["sites"]["site-4"]["reason"]
    assert summary["sites"]["site-4"]["proposals"] == 0


def test_volumes_whose_slices_all_carry_their_eyes_diagnosis_are_unchanged(scans, octdl, tmp_path):
    """Half of each diseased eye's slices are healthy ones."""
    fed, rows = split(scans, tmp_path / "fed", 0), []
    healthy, diseased = (iter(sorted((octdl / name).iterdir())[MOST[name] :]) for name in ("NO", "AMD"))
    (fed / "volumes").mkdir()
    for eye, label in enumerate(["NO"] * 3 + ["AMD"] * 3):
        for number in range(20):
            path = next(diseased if label == "AMD" and number % 2 else healthy)
            rows.append((path.name, label, f"eye-{eye}"))
            shutil.copy(path, fed / "volumes")
    save_csv(fed / "volumes/labels.csv", [("file", "label", "patient"), *rows])

    summary = check(fed)

    assert [(site["flagged"], site["edits"]) for site in summary["sites"].values()] == [(False, 0)] * 5


def test_with_a_look_for_each_site_only_the_noisy_one_is_corrected(scans, tmp_path):
    options = {"sites": 3, "alpha": 5, "noisy_share": 1 / 3, "rate": 0.3, "test_share": 0, "own_looks": True}
    octfl.split_data(scans, out=tmp_path / "fed", **options)
    summary = check(tmp_path / "fed")
    assert [name for name, site in summary["sites"].items() if site["flagged"]] == summary["truth"]["noisy_sites"]
    assert summary["truth"]["precision"] > 0.8


@pytest.mark.parametrize("draw", range(6))
def test_small_sites_with_right_labels_are_never_accused(draw, octdl, tmp_path):
    hospitals = Hospitals(tmp_path / "fed", COMMON_NAMES, np.random.default_rng(draw))
    for number in range(2 + draw % 2):
        hospitals.add(f"site-{number}", octdl, 50, fellow_eyes=draw >= 3)
    assert set(outcomes(check(hospitals.folder))) <= {("clean", 0), ("undetermined", 0)}


@pytest.mark.parametrize(
    "sites",
    [
        [("octdl", 280, 0), ("kermany", 280, 1), ("kermany", 280, 1)],
        [("octdl", 150, 0), ("kermany", 500, 0.7)],
    ],
    ids=["the right site has its own scanner", "the mistaken site has most of the scans"],
)
def test_a_swap_across_scanners_is_named_and_draws_no_edit(sites, octdl, tmp_path):
    hospitals = Hospitals(tmp_path / "fed", COMMON_NAMES, np.random.default_rng(0))
    for number, (source, size, rate) in enumerate(sites):
        swap = {"rate": rate, "noise": "look-alike", "transitions": {"AMD": "DME"}}
        hospitals.add(f"site-{number}", octdl.with_name(source), size, **swap)

    summary = check(hospitals.folder)

    assert set(outcomes(summary)) == {("undetermined", 0)}
    assert any("disagree about AMD and DME" in note for note in summary["notes"])
