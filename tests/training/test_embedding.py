from dataclasses import replace

import numpy as np
import pytest
import torch

from octfl.data.cache.contents import image_store
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import BAND
from octfl.models.int8 import int8_works
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2
from octfl.training import embedding
from octfl.training.device import Compute, choose_compute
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


@pytest.mark.slow
@pytest.mark.skipif(not int8_works(), reason="needs a CPU with AVX2")
def test_int8_features_are_near_float32_whatever_their_batch_and_never_stand_in_for_exact_ones(embed):
    weights = trunk_weights(DINOV2, "imagenet")
    in_float32 = replace(embed, compute=Compute(torch.device("cpu"), None))
    in_int8 = replace(embed, compute=replace(in_float32.compute, int8=True))
    scans = np.arange(4)

    quick = in_int8(DINOV2, weights, scans)
    exact = in_int8(DINOV2, weights, scans, exact=True)
    full = in_float32(DINOV2, weights, scans)
    alone = embedding.features_of(DINOV2, weights, embed.bands(scans[:1]), in_int8.compute)

    np.testing.assert_array_equal(exact.astype(np.float16), full)
    np.testing.assert_array_equal(alone[:], quick[:1])
    assert 0.005 < np.linalg.norm(quick - exact) / np.linalg.norm(exact) < 0.1
