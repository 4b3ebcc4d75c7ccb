"""The whole check, on federations whose wrong labels are planted."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.data.phantoms import CLASSES
from octfl.files import save_csv


def check(federation, out, **settings):
    return octfl.simulate(federation, out=out, method="label-check", engine="local", **settings)


def verdicts(summary):
    return [site["verdict"] for site in summary["sites"].values()]


def build(phantoms, folder, *sites):
    """Each site is (true classes, scans of each, function from a true class and a scan's number to its label)."""
    left = {name: sorted((phantoms / name).iterdir()) for name in CLASSES}
    for k, (classes, count, label) in enumerate(sites, 1):
        (site := folder / f"site-{k}").mkdir(parents=True)
        chosen = [
            (shutil.copy(left[c].pop(), site).rpartition("/")[2], label(c, i)) for c in classes for i in range(count)
        ]
        save_csv(site / "labels.csv", [("file", "label"), *chosen])
    return folder


def right(name, _):
    return name


def swapped(name, _):
    return {"CNV": "DME", "DME": "CNV"}.get(name, name)


def test_the_noisy_site_is_found_measured_and_corrected_without_training(federation, tmp_path):
    summary = check(federation, tmp_path / "run")

    (noisy,) = summary["truth"]["noisy_sites"]
    assert {name: s["verdict"] for name, s in summary["sites"].items() if s["verdict"] != "clean"} == {noisy: "noisy"}
    assert summary["sites"][noisy]["evidence"]["noise_rate"] == pytest.approx(0.5, abs=0.06)
    assert min(summary["truth"]["recovery"], summary["truth"]["precision"]) > 0.9
    assert (summary["rounds_completed"], summary["test"], (tmp_path / "run/model").exists()) == (0, None, False)
    edits = [e for e in octfl.audit_entries(tmp_path / "run/sites" / noisy) if e["action"] == "edit"]
    assert len(edits) == summary["sites"][noisy]["edits"]
    assert min(entry["scores"]["confidence"] for entry in edits) >= 0.7


def test_right_labels_draw_no_flag_and_a_lone_slip_is_listed_but_not_changed(phantoms, tmp_path):
    def slip(name, i):
        return "DME" if (name, i) == ("NORMAL", 0) else name

    fed = build(
        phantoms,
        tmp_path / "fed",
        (CLASSES, 20, slip),
        (CLASSES[:2], 14, right),
        (["NORMAL"], 20, right),
        (CLASSES[2:], 4, right),
    )
    summary = check(fed, tmp_path / "run")

    assert verdicts(summary) == ["clean", "clean", "clean", "undetermined"]
    marks = [
        (e["action"], e["old"], e["new"]) for e in octfl.audit_entries(tmp_path / "run/sites/site-1") if e["scores"]
    ]
    assert marks == [("suspect", "DME", "NORMAL")]
    assert sum(site["edits"] for site in summary["sites"].values()) == 0


def test_the_table_says_which_class_is_taken_for_which(phantoms, tmp_path):
    def half(name, i):
        return "NORMAL" if name == "DME" and i % 2 else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES, 16, right), (CLASSES, 16, right), (CLASSES, 16, half))
    table = check(fed, tmp_path / "run")["sites"]["site-3"]["evidence"]["recorded_as"]
    assert table["NORMAL"] == pytest.approx({"CNV": 0, "DME": 8, "DRUSEN": 0, "NORMAL": 16}, abs=1)


def test_two_sites_that_contradict_each_other_are_undetermined_until_one_is_trusted(phantoms, tmp_path):
    fed = build(phantoms, tmp_path / "fed", (CLASSES[:2], 20, right), (CLASSES[:2], 20, swapped))

    unsure = check(fed, tmp_path / "a")
    assert verdicts(unsure) == ["undetermined"] * 2
    assert "trusted_sites" in unsure["sites"]["site-1"]["reason"]
    assert sum(site["edits"] for site in unsure["sites"].values()) == 0
    assert sum(site["proposals"] for site in unsure["sites"].values()) == 40

    sure = check(fed, tmp_path / "b", trusted_sites=["site-1"])
    assert (verdicts(sure), sure["sites"]["site-2"]["edits"]) == (["clean", "noisy"], 40)


def test_a_class_that_only_a_noisy_site_holds_leaves_it_undetermined(phantoms, tmp_path):
    def mixed(name, i):
        return swapped(name, i) if i % 2 else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES[:3], 16, right), (CLASSES[:3], 16, right), (CLASSES, 16, mixed))
    site = check(fed, tmp_path / "run")["sites"]["site-3"]
    assert (site["verdict"], site["edits"], site["proposals"]) == ("undetermined", 0, 16)
    assert "NORMAL" in site["reason"]


def test_labels_unrelated_to_the_scans_are_never_called_clean(phantoms, tmp_path):
    rng = np.random.default_rng(0)
    fed = build(phantoms, tmp_path / "fed", *[(CLASSES, 16, lambda *_: rng.choice(CLASSES))] * 3)
    assert verdicts(check(fed, tmp_path / "run")) == ["undetermined"] * 3


def test_ten_classes_over_thirty_small_sites(tmp_path):
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:64, :64]
    for c in range(10):  # gratings: five periods, upright or slanted
        (tmp_path / "data" / f"grade{c}").mkdir(parents=True)
        for i in range(90):
            wave = np.sin((x + y * (c // 5)) * 2 * np.pi / (4, 6, 9, 14, 22)[c % 5] + rng.uniform(0, 7))
            pixels = (110 + 60 * wave + rng.normal(0, 8, x.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "data" / f"grade{c}" / f"{i}.png")
    octfl.split_data(tmp_path / "data", out=tmp_path / "fed", sites=30, alpha=2, noisy_share=0.3, test_share=0)

    summary = check(tmp_path / "fed", tmp_path / "run")

    assert [name for name, site in summary["sites"].items() if site["flagged"]] == summary["truth"]["noisy_sites"]
    assert Counter(verdicts(summary))["clean"] >= 18
    assert summary["truth"]["precision"] > 0.95


def test_on_real_scans_it_corrects_the_noisy_site_and_leaves_right_labels_alone(kermany, tmp_path):
    for folder in kermany.iterdir():
        (tmp_path / "data" / folder.name).mkdir(parents=True)
        for path in sorted(folder.iterdir())[:110]:
            (tmp_path / "data" / folder.name / path.name).symlink_to(path)
    results = {}
    for rate in (0, 0.6):
        octfl.split_data(
            tmp_path / "data", out=tmp_path / f"fed{rate}", sites=3, alpha=2, noisy_share=1 / 3, rate=rate, test_share=0
        )
        results[rate] = check(tmp_path / f"fed{rate}", tmp_path / f"run{rate}")

    assert verdicts(results[0]) == ["clean"] * 3
    assert sorted(verdicts(results[0.6])) == ["clean", "clean", "noisy"]
    assert min(results[0.6]["truth"]["recovery"], results[0.6]["truth"]["precision"]) > 0.8
