import json
import shutil

import numpy as np
import pytest
from PIL import Image

from octfl.evaluation.shift import feature_shift, share_shift
from octfl.inference.drift import Sample, compare


def test_the_score_is_the_squared_shift_of_the_standardised_mean():
    is_new = np.arange(400) >= 200
    features = np.random.default_rng(0).normal(size=(400, 64)) + 2 * is_new[:, None]

    found = feature_shift(features, np.arange(400), is_new)

    assert (found.score, found.shifted) == (pytest.approx(2**2 / (1 + 1), rel=0.03), True)
    assert share_shift((np.arange(400) >= 320).astype(int), np.arange(400), is_new).score == pytest.approx(0.4)


def test_the_many_alike_scans_of_a_few_patients_raise_no_alarm():
    rng = np.random.default_rng(0)
    patients = np.arange(24).repeat(25)
    features = rng.normal(size=(24, 32))[patients] + 0.1 * rng.normal(size=(600, 32))

    assert not feature_shift(features, patients, patients >= 20).shifted
    assert feature_shift(features, np.arange(600), patients >= 20).shifted


@pytest.mark.parametrize("shift", [0, 0.3])
def test_being_less_sure_than_of_the_training_scans_is_an_alarm_only_with_changed_features(shift):
    rng = np.random.default_rng(0)
    trained_on = Sample(rng.normal(size=(200, 64)), np.tile([0.99, 0.01], (200, 1)), np.arange(200))
    new = Sample(rng.normal(shift, size=(200, 64)), np.tile([0.7, 0.3], (200, 1)), np.arange(200))

    found = compare(trained_on, new, ["a", "b"], unsure_below=0.9)

    assert found["shifted"] == found["tests"]["unsure"]["shifted"] == bool(shift)


def test_the_command_tells_another_export_from_more_of_the_same(cli, models, phantoms, tmp_path):
    files = sorted(phantoms.glob("*/*.png"))
    for name, chosen in {"earlier": files[0::4], "same": files[1::4], "one": files[2:3]}.items():
        (tmp_path / name).mkdir()
        for path in chosen:
            shutil.copy(path, tmp_path / name)
    (tmp_path / "washed").mkdir()
    for path in files[1::4]:
        Image.open(path).point(lambda grey: 70 + grey // 2).save(tmp_path / "washed" / path.name)
    arguments = ("drift", models["linear"], tmp_path / "earlier")

    same = json.loads(cli(*arguments, tmp_path / "same", "--json").out)
    washed = cli(*arguments, tmp_path / "washed")
    too_few = cli(*arguments, tmp_path / "one")

    assert (same["shifted"], same["data"]["scans"]) == (False, 48)
    assert (washed.status, washed.out.startswith("The new scans differ in their features")) == (0, True)
    assert (too_few.status, "too few to tell" in too_few.err) == (2, True)
