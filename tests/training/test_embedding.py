"""The order of decoding for a GPU, which is tested here on the CPU."""

import numpy as np
import pytest

from octfl.data.cache.contents import image_store
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import BAND
from octfl.training import embedding
from octfl.training.device import choose_compute
from tests.flare.waiting import wait_for


@pytest.fixture
def embed(phantoms, cache, monkeypatch):
    monkeypatch.setitem(embedding._BATCH, "cuda", 1)  # chunks of 16
    scans = take_inventory(phantoms / "CNV", cache, labelled=False).scans[:40]
    return embedding.Embedder(phantoms / "CNV", scans, cache, choose_compute("cpu"))


def test_for_a_gpu_one_chunk_is_decoded_ahead_and_the_images_are_the_same(embed):
    keys = [BAND.key(scan.pixel_hash, scan.depth) for scan in embed.scans]
    store = image_store(embed.cache, BAND)
    chunks = embed.prepared_chunks(embed.scans, "cuda")

    first = next(chunks)
    wait_for(lambda: not store.missing(keys[:32]), seconds=60)
    assert store.missing(keys) == set(keys[32:])

    scans, images = zip(first, *chunks, strict=True)
    assert [scan for chunk in scans for scan in chunk] == list(embed.scans)
    np.testing.assert_array_equal(np.concatenate(images), embed.bands(np.arange(40)))
