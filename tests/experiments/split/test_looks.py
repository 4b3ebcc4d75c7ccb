import numpy as np
import pytest
from PIL import Image

import octfl
from octfl.experiments.grid.cells import Split
from octfl.experiments.split.looks import LOOKS, Look

HASH = "ab" * 32


def band(first, last):
    """A dark scan of 100 rows, with bright ones from `first` up to `last`."""
    scan = np.full((100, 60), 0.1, np.float32)
    scan[first:last] = 0.8
    return scan


@pytest.mark.parametrize("first", [0, 40, 80])
@pytest.mark.parametrize("depth", [0.5, 1.5])
def test_another_depth_keeps_the_whole_retina(first, depth):
    drawn = np.asarray(Look("test", depth=depth).draw(band(first, first + 20), HASH))
    assert (drawn.shape, (drawn[:, 0] == 204).sum()) == ((100 * depth, 60), 20)


def test_grey_levels_follow_gamma_black_and_white():
    drawn = np.asarray(Look("test", gamma=2, black=0.2, white=0.7).draw(band(40, 60), HASH))
    # 0.2 + 0.5 * 0.1² = 0.205, and 0.2 + 0.5 * 0.8² = 0.52.
    assert np.unique(drawn).tolist() == [52, 133]


def test_the_looks_differ_and_draw_copies_alike():
    drawn = [look.draw(band(40, 60), HASH).tobytes() for look in LOOKS]
    assert len(set(drawn)) == len(LOOKS)
    assert drawn == [look.draw(band(40, 60), HASH).tobytes() for look in LOOKS]


@pytest.mark.parametrize("cases", [None, 4])
def test_own_looks_change_the_pixels_and_neither_the_split_nor_the_noise(phantoms, tmp_path, cases):
    options = {"sites": 2, "alpha": 100, "cases": cases}
    plain = octfl.split_data(phantoms, out=tmp_path / "plain", **options)
    own = octfl.split_data(phantoms, out=tmp_path / "own", own_looks=True, **options)

    assert [(part.classes, part.wrong) for part in own.values()] == [(p.classes, p.wrong) for p in plain.values()]
    assert own["site-1"].look != own["site-2"].look
    with Image.open(next(phantoms.rglob("*.png"))) as source:
        heights = {look.name: round(look.depth * source.height) for look in LOOKS}
    expected = {site: {heights[own[site].look]} for site in ("site-1", "site-2")}
    expected["test"] = expected["site-1"] | expected["site-2"]
    for name, wanted in expected.items():
        assert {Image.open(path).height for path in (tmp_path / "own" / name).rglob("*.png")} == wanted


def test_a_grid_keeps_the_folders_of_splits_without_looks():
    assert Split().name == "sites-5_alpha-0.5_noisy-0.6_test-0.2"
    assert Split(own_looks=True).name != Split().name
