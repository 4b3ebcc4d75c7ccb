import numpy as np
import torch

from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.models.trunks import RESNET, new_trunk
from octfl.models.weights import weights_of
from octfl.training.device import Compute, choose_compute
from octfl.training.embedding import Embedder


def test_features_never_come_from_a_cache_that_was_filled_at_another_precision(phantoms, cache, tmp_path):
    folder = phantoms / "CNV"
    scans = take_inventory(folder, cache, labelled=False).scans[:1]
    weights = weights_of(new_trunk(RESNET))

    def features(cache, autocast_type, exact):
        embed = Embedder(folder, scans, cache, Compute(torch.device("cpu"), autocast_type))
        return embed(RESNET, weights, np.arange(1), exact=exact).astype(np.float32).tobytes()

    ways = [(torch.bfloat16, False), (None, False), (torch.bfloat16, True)]
    from_one_cache = [features(cache, *way) for way in ways]
    from_empty_caches = [features(Cache(tmp_path / str(number)), *way) for number, way in enumerate(ways)]

    assert from_one_cache == from_empty_caches
    assert len(set(from_one_cache)) == len(ways)


def test_float32_is_not_rounded_to_tf32_whatever_the_process_had_set():
    torch.backends.cudnn.allow_tf32 = True
    torch.set_float32_matmul_precision("high")

    choose_compute("auto")

    assert not torch.backends.cudnn.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32
