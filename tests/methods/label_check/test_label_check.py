"""The whole check, on federations whose wrong labels are planted."""

import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.data.phantoms import CLASSES
from octfl.experiments.split.looks import LOOKS
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.storage.files import save_csv
from tests.support import run_over_network

pytestmark = [pytest.mark.usefixtures("unsynced"), pytest.mark.slow]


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
    marks = [entry for entry in octfl.audit_entries(tmp_path / "run/sites/site-1") if entry["scores"]]
    likely = [(entry["action"], entry["old"], entry["new"]) for entry in marks if entry["scores"]["doubt"] > 0.1]
    assert (likely, len(marks)) == ([("suspect", "DME", "NORMAL")], 4)
    assert sum(site["edits"] for site in summary["sites"].values()) == 0


def test_the_noise_matrix_says_which_class_is_taken_for_which(phantoms, tmp_path):
    def half(name, i):
        return "NORMAL" if name == "DME" and i % 2 else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES, 16, right), (CLASSES, 16, right), (CLASSES, 16, half))
    table = check(fed, tmp_path / "run")["sites"]["site-3"]["evidence"]["recorded_as"]
    assert table["NORMAL"] == pytest.approx({"CNV": 0, "DME": 8, "DRUSEN": 0, "NORMAL": 16}, abs=1)


@pytest.mark.parametrize("swapping", [1, 2])
def test_sites_that_disagree_about_classes_are_undetermined_until_one_is_trusted(swapping, phantoms, tmp_path):
    fed = build(phantoms, tmp_path / "fed", (CLASSES[:3], 12, right), *[(CLASSES[:3], 12, swapped)] * swapping)

    unsure = check(fed, tmp_path / "a")
    assert set(verdicts(unsure)) == {"undetermined"}
    assert sum(site["edits"] for site in unsure["sites"].values()) == 0
    assert any("disagree about CNV and DME" in note and "trusted_sites" in note for note in unsure["notes"])

    sure = check(fed, tmp_path / "b", trusted_sites=["site-1"])
    assert [site["edits"] for site in sure["sites"].values()] == [0] + [24] * swapping


def test_a_trusted_site_that_all_others_contradict_is_obeyed_with_a_warning(phantoms, tmp_path):
    fed = build(phantoms, tmp_path / "fed", (CLASSES[:2], 16, swapped), *[(CLASSES[:2], 16, right)] * 2)
    summary = check(fed, tmp_path / "run", trusted_sites=["site-1"])
    assert verdicts(summary) == ["clean", "noisy", "noisy"]
    assert any("agree with each other against site-1" in note for note in summary["notes"])


def test_sites_whose_classes_are_all_too_small_to_report_are_told_so(phantoms, tmp_path):
    summary = check(build(phantoms, tmp_path / "fed", *[(CLASSES, 4, right)] * 2), tmp_path / "run")
    assert [("min_class_count" in site["reason"], site["verdict"]) for site in summary["sites"].values()] == [
        (True, "undetermined")
    ] * 2


def test_a_class_that_only_a_noisy_site_holds_does_not_keep_it_from_being_judged(phantoms, tmp_path):
    def mixed(name, i):
        return swapped(name, i) if i % 2 else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES[:3], 16, right), (CLASSES[:3], 16, right), (CLASSES, 16, mixed))
    site = check(fed, tmp_path / "run")["sites"]["site-3"]
    assert (site["verdict"], site["edits"]) == ("noisy", 16)


def changes(state):
    return Counter((row.original_label, row.label) for row in octfl.export_labels(state) if row.source == "method")


def test_two_classes_that_look_the_same_and_a_class_of_few_patients_are_left_alone_and_named(phantoms, tmp_path):
    def twins(name, i):
        return "TWIN" if name == "NORMAL" and i // 2 % 2 else name

    def noisy(name, i):
        return "RARE" if name == "DRUSEN" and i < 6 else twins(swapped(name, i) if i % 2 else name, i)

    fed = build(phantoms, tmp_path / "fed", (CLASSES, 16, twins), (CLASSES, 16, twins), (CLASSES, 16, noisy))
    summary = run_over_network(fed, tmp_path / "run", "label-check", site={"all": {"min_class_count": 3}})

    assert verdicts(summary) == ["clean", "clean", "noisy"]
    assert changes(tmp_path / "run/sites/site-3") == {("CNV", "DME"): 8, ("DME", "CNV"): 8}
    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert "changed no label between them: NORMAL and TWIN." in page
    assert "Too few patients were found to have RARE" in page


def test_a_site_that_holds_anothers_scans_is_named_from_sums_alone_and_by_the_simulation(federation, tmp_path):
    fed = shutil.copytree(federation, tmp_path / "fed")
    shutil.copytree(fed / "site-1", fed / "site-4")
    from_sums, from_pixels = (note for note in check(fed, tmp_path / "run")["notes"] if "site-4" in note)
    assert from_sums.startswith("site-1 and site-4 seem to hold the same scans")
    assert "scans of site-1 are also at site-4" in from_pixels


def test_scans_that_a_person_excluded_take_no_part(federation, tmp_path):
    first = run_over_network(federation, tmp_path / "first", "label-check", states=tmp_path / "states")
    fed = shutil.copytree(federation, tmp_path / "fed")
    header, *rows = (fed / "site-1/labels.csv").read_text().splitlines(keepends=True)
    (fed / "site-1/labels.csv").write_text("".join([header, *rows[7:]]))
    for file in (row.split(",")[0] for row in rows[:7]):
        octfl.decide(tmp_path / "states/site-1", file, "exclude", by="A. Tester", reason="a test")
        (fed / "site-1" / file).unlink()

    excluded = run_over_network(federation, tmp_path / "excluded", "label-check", states=tmp_path / "states")
    removed = run_over_network(fed, tmp_path / "removed", "label-check")

    before, without, never = (
        [site["evidence"] for site in run["sites"].values()] for run in (first, excluded, removed)
    )
    assert before != without == never


def test_the_check_does_without_a_site_that_fails_at_its_scans(federation, tmp_path):
    noisy = [name for name, site in check(federation, tmp_path / "whole")["sites"].items() if site["flagged"]]
    lost = min({"site-1", "site-2"} - set(noisy))
    fed = shutil.copytree(federation, tmp_path / "fed", ignore=shutil.ignore_patterns(lost))

    def drop(site, message, deliver):
        return None if (site, decode(message, Request).step) == (lost, "embed_scans") else deliver(message)

    sites = run_over_network(federation, tmp_path / "run", "label-check", fault=drop)["sites"]

    assert sites.pop(lost)["reason"] == "It missed the check."
    assert sites == run_over_network(fed, tmp_path / "without", "label-check")["sites"]


def test_settings_of_the_release_keep_its_trunk_and_are_obeyed(federation, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("format: 1\ncheck_weights: imagenet\nmin_evidence_per_scan: 0.05\nmin_confidence: 1\n")

    summary = check(federation, tmp_path / "run", config=config)

    assert "check_backbone: resnet18-lite" in (tmp_path / "run/config.yaml").read_text()
    (noisy,) = (site for site in summary["sites"].values() if site["flagged"])
    assert (noisy["edits"], noisy["suspects"] > 10) == (0, True)
    assert verdicts(check(federation, tmp_path / "lenient", config=config, min_noise_rate=0.7)).count("noisy") == 0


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


@pytest.mark.parametrize("method", ["label-check", "concord-fast"])
def test_one_site_alone_gets_its_slips_at_the_top_of_its_list(method, phantoms, tmp_path):
    def slip(name, i):
        return "DME" if (name, i) == ("NORMAL", 0) else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES, 20, slip))
    summary = octfl.simulate(fed, out=tmp_path / "run", method=method, engine="local")

    suspects = octfl.list_suspects(tmp_path / "run/sites/site-1")
    assert verdicts(summary) == ["clean"]
    assert (len(suspects), suspects[0].label, suspects[0].likely_label) == (80, "DME", "NORMAL")


@pytest.mark.usefixtures("tiny_network")
@pytest.mark.parametrize("method", ["concord-fast", "concord"])
def test_a_coarse_label_stands_for_any_of_its_classes_and_is_corrected_to_another(method, phantoms, tmp_path):
    def coarse(name, i):
        return "AMD" if name in ("CNV", "DRUSEN") or (name == "NORMAL" and i % 2) else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES, 12, right), (CLASSES, 12, right), (CLASSES, 20, coarse))
    summary = run_over_network(fed, tmp_path / "run", method, class_map={"AMD": ["CNV", "DRUSEN"]})

    assert verdicts(summary) == ["clean", "clean", "noisy"]
    assert changes(tmp_path / "run/sites/site-3") == {("AMD", "NORMAL"): 10}
    if method == "concord-fast":
        rows = octfl.predict(tmp_path / "run", fed / "site-3").rows
        assert np.mean([(phantoms / row.label / row.file).exists() for row in rows]) > 0.95


def test_corrections_that_would_empty_a_class_on_a_sites_own_scanner_are_only_proposed(phantoms, tmp_path):
    def invented(name, i):
        return "NORMAL" if i % 2 else name

    fed = build(phantoms, tmp_path / "fed", (CLASSES, 14, right), (CLASSES, 14, right), (CLASSES[:2], 20, invented))
    for path in (fed / "site-3").glob("*.png"):
        pixels = np.asarray(Image.open(path).convert("L"), np.float32) / 255
        LOOKS[-1].draw(pixels, "0" * 16).save(path)

    site = check(fed, tmp_path / "run")["sites"]["site-3"]
    assert (site["verdict"], site["edits"], "empty" in site["reason"]) == ("undetermined", 0, True)
    assert site["proposals"] >= 15
