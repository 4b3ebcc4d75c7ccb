from typing import get_args

import numpy as np
import pytest
import torch
from monai.transforms import Compose

from octfl.data.preprocess.augment import AUGMENTATIONS, augmenter
from octfl.data.preprocess.retina import blank_wedges, flatten
from octfl.data.preprocess.transforms import PrepareScan
from octfl.data.records import Preparation
from octfl.federation.settings import Augmentation

ROWS, X = np.arange(256)[:, None], np.linspace(-1, 1, 256)
CURVE = 150 + 25 * X - 20 * X**2


def retina(swelling=0):
    top = CURVE - 35 - swelling * np.exp(-((X / 0.3) ** 2))
    return (0.4 * ((top < ROWS) & (ROWS < CURVE)) + 0.9 * (np.abs(ROWS - CURVE) < 3)).clip(0, 0.9).astype(np.float32)


@pytest.mark.parametrize("swelling", [0, 60])
def test_a_tilted_curved_retina_comes_out_level_even_with_oedema(swelling):
    bright = flatten(retina(swelling)) > 0.7
    rows = (bright * np.arange(len(bright))[:, None]).sum(axis=0) / bright.sum(axis=0)
    assert np.ptp(rows) < 4


def test_a_white_slab_off_the_border_goes_and_a_saturated_layer_stays():
    image = np.where(np.abs(ROWS - CURVE) < 2, np.float32(1), retina())
    slabbed = image.copy()
    slabbed[230:245, 100:240] = 1
    assert flatten(image).max() > 0.99
    np.testing.assert_array_equal(flatten(slabbed), flatten(image))


def test_white_wedges_go_and_white_tissue_stays():
    image = np.full((100, 100), 0.2, np.float32)
    image[np.add.outer(np.arange(100), np.arange(100)) < 30] = image[50:55, 40:60] = image[-2:] = 1
    blanked = blank_wedges(image)
    assert blanked[:10, :10].max() == blanked[-2:].max() == 0
    assert (blanked[50:55, 40:60] == 1).all()


@pytest.mark.parametrize("value", [0, 0.5, 1])
@pytest.mark.parametrize("mode", ["retina", "paper"])
def test_a_blank_scan_is_prepared_like_any_other(mode, value):
    prepared = Compose([PrepareScan(Preparation(mode, 32))])(np.full((20, 50), value, np.float32))
    assert (prepared.shape, prepared.dtype) == ((32, 32), np.uint8)
    assert prepared[16, 16] == (0 if (mode, value) == ("retina", 1) else round(255 * value))  # white is a wedge


def test_the_setting_offers_exactly_the_augmentations_that_exist():
    assert set(get_args(Augmentation)) == set(AUGMENTATIONS)


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_each_scan_gets_its_own_draw_and_a_seed_repeats_them(name):
    batch = torch.from_numpy(retina()).expand(8, 1, -1, -1)
    result = augmenter([name], seed=1)(batch)
    assert not (result == result[0]).all()
    assert 0 <= result.min() <= result.max() <= 1
    assert torch.equal(result, augmenter([name], seed=1)(batch))
    assert not torch.equal(result, augmenter([name], seed=2)(batch))
