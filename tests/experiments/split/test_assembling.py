from collections import Counter, defaultdict

import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.common.errors import InputError
from octfl.common.seeds import stream
from octfl.data.cases import case_numbers, members
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import Scan
from octfl.experiments.split.assembling import assemble
from octfl.experiments.split.truth import read_truth
from octfl.storage.files import save_csv
from tests.support import picture, save_pictures

CLASSES = ["CNV", "DRUSEN", "NORMAL"]


def listed(per_class, per_patient, classes=CLASSES):
    names = [(name, i) for name in classes for i in range(per_class)]
    return [Scan(f"{c}/{i}", 1, f"{c}{i}", patient=f"{c}{i // per_patient}", label=c) for c, i in names]


def test_cases_are_mixed_in_the_shares_of_graded_volumes():
    scans = listed(3000, 3)
    slices, labels, _ = assemble(scans, CLASSES, 30, 4, stream(0))

    def shares(label):
        counts = Counter(scans[i].label for k in np.flatnonzero(labels == label) for i in slices[k])
        return [counts[name] / counts.total() for name in CLASSES]

    assert shares(0) == pytest.approx([0.62, 0.23, 0.15], abs=0.08)
    assert shares(1) == pytest.approx([0, 0.64, 0.36], abs=0.08)
    assert shares(2) == pytest.approx([0, 0.005, 0.995], abs=0.005)
    assert (min(map(len, slices)) >= 25, max(map(len, slices)) <= 35) == (True, True)


def test_no_scan_is_in_two_cases_and_cases_that_share_a_patient_are_one_group():
    scans = listed(240, 6)
    slices, _, groups = assemble(scans, CLASSES, 30, 4, stream(0))

    groups_of = defaultdict(set)
    for own, group in zip(slices, groups, strict=True):
        for i in own:
            groups_of[scans[i].patient].add(group)
    assert max(Counter(i for own in slices for i in set(own)).values()) == 1
    assert {len(found) for found in groups_of.values()} == {1}
    assert len(slices) > len(set(groups)) > len(slices) / 2


def test_a_split_has_one_label_for_each_case_and_makes_whole_cases_wrong(phantoms, tmp_path, cli, cache):
    fed = tmp_path / "fed"
    result = cli(
        "data", "split", phantoms, "--out", fed, "--cases", 8, "--sites", 2, "--noisy-share", 0.5, "--alpha", 9
    )

    truth, places, wrong = read_truth(fed), defaultdict(set), 0
    for name in ("site-1", "site-2", "test"):
        scans = take_inventory(fed / name, cache).scans
        firsts = np.unique(case_numbers(scans), return_index=True)[1]
        assert len(firsts) == len({scan.volume for scan in scans}) == len(list(fed.glob(f"{name}/eye-*")))
        assert len(firsts) == len((fed / name / "labels.csv").read_text().splitlines()) - 1
        wrong += sum(truth.get((name, scans[i].file, 1), scans[i].label) != scans[i].label for i in firsts)
        for scan in scans:
            places[scan.pixel_hash].add(name)
    assert {len(found) for found in places.values()} == {1}
    assert wrong == sum(int(line.split()[-1]) for line in result.out.splitlines()[1:]) > 0
    assert "assembled cases" in result.out


def test_data_that_cannot_be_assembled_is_refused(phantoms, tmp_path):
    with pytest.raises(InputError, match="none of dry, wet is named normal"):
        assemble(listed(9, 1, ["dry", "wet"]), ["dry", "wet"], 30, 2, stream(0))
    with pytest.raises(InputError, match="needs more patients"):
        assemble(listed(2, 1), CLASSES, 30, 2, stream(0))
    with pytest.raises(InputError, match="--cases is 1"):
        octfl.split_data(phantoms, out=tmp_path / "fed", cases=1)


def test_real_volumes_and_folders_of_slices_stay_cases_and_go_wrong_as_a_whole(tmp_path, cache):
    data, fed, rows = tmp_path / "data", tmp_path / "fed", []
    for i in range(16):
        save_pictures(data, *(f"eye{i}/{k}.png" for k in range(3)))
        if i % 2:
            first, *rest = (Image.fromarray(picture([i, k])) for k in range(3))
            first.save(data / f"eye{i}.tif", save_all=True, append_images=rest)
        rows += [(name, CLASSES[2 * (i < 8)], f"p{i}") for name in [f"eye{i}", *[f"eye{i}.tif"] * (i % 2)]]
    save_csv(data / "labels.csv", [("file", "label", "patient"), *rows])

    octfl.split_data(data, out=fed, sites=2, alpha=99, noisy_share=0.5, rate=0.5, test_share=0)

    truth, wrong = read_truth(fed), []
    for site in ("site-1", "site-2"):
        scans = take_inventory(fed / site, cache).scans
        for case in members(case_numbers(scans)):
            wrong.append(sum(truth[site, scans[i].file, scans[i].frame] != scans[i].label for i in case))
    assert (len(wrong), set(wrong)) == (24, {0, 3})
    with pytest.raises(InputError, match="whole cases already"):
        octfl.split_data(data, out=tmp_path / "again", cases=8)
