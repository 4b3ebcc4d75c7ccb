"""The speed benchmark's starting weights: the same for both sides, and a stand-in where ImageNet's are out of reach."""

import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from torch.nn import functional

from benchmarks.usual_script import BATCH_SIZE, IMAGE_SIZE, Network, class_names, site_names
from octfl.common.seeds import draw_seed, stream
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import Preparation
from octfl.models.backbones import Classifier
from octfl.models.trunks import RESNET
from octfl.models.weights import build, initial_weights, load_weights, weights_of
from octfl.training.device import Compute
from octfl.training.loop import Batch, Recipe, fit

SEED = 0


def _starting_network(backbone: str, classes: int, source: str) -> Classifier:
    remedy = f"Pass --weights {backbone}=FILE."
    found = source if source in ("imagenet", "none") else Path(source)
    seed = draw_seed(stream(SEED, "weights"))
    network = build(backbone, classes)
    load_weights(network, initial_weights(backbone, classes, found, seed, remedy=remedy))
    return network.eval()


def write_usual_start(path: Path, backbone: str, source: str, federation: Path, compute: Compute) -> None:
    """Save the weights that octfl starts from in the usual script's layout, and check that both compute the same.

    Then take one step on the device, so that the first program in the race does not pay for reading its libraries.
    """
    classes = len(class_names(federation))
    ours, usual = _starting_network(backbone, classes, source), Network(backbone, classes).eval()
    stem, *rest = ours.state_dict().values()
    usual.load_state_dict(dict(zip(usual.state_dict(), [stem.repeat(1, 3, 1, 1) / 3, *rest], strict=True)))
    images = torch.rand(2, 1, IMAGE_SIZE, IMAGE_SIZE)
    torch.testing.assert_close(usual(images.repeat(1, 3, 1, 1) * 2 - 1), ours(images), atol=1e-3, rtol=1e-3)
    torch.save(usual.state_dict(), path)
    with compute.autocast():
        logits = compute.place(ours)(images.to(compute.device))
    logits.sum().backward()


def distil(path: Path, backbone: str, teacher_source: str, federation: Path, compute: Compute, epochs: int) -> None:
    """Teach `backbone` to give the pretrained ResNet's feature maps on the sites' scans, and save it.

    It sees no label and no test scan. From random weights, SqueezeNet stays at chance for a race's few rounds.
    """
    cache, preparation = Cache(path.with_name("distilling")), Preparation("paper", IMAGE_SIZE)
    sites = [take_inventory(federation / site, cache, preparation=preparation) for site in site_names(federation)]
    images = prepared_images(cache, preparation, [scan for site in sites for scan in site.scans])
    teacher = compute.place(_starting_network(RESNET, 2, teacher_source))
    with torch.no_grad():
        batches = (compute.images(images[i : i + BATCH_SIZE]) for i in range(0, len(images), BATCH_SIZE))
        targets = torch.cat([teacher.maps(batch)[-1] for batch in batches])
    targets = (targets - targets.mean(dim=(0, 2, 3), keepdim=True)) / targets.std()

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        maps = model.maps(batch.images)[-1]
        wanted = functional.adaptive_avg_pool2d(targets[compute.tensor(batch.scans)], maps.shape[-1])
        return (model.head(maps.movedim(1, 3)).float() - wanted.movedim(1, 3)).square().mean(dim=(1, 2, 3))

    student, recipe = compute.place(build(backbone, targets.shape[1], SEED)), Recipe(epochs, 16, 5e-4, 0, [])
    left = fit(student, images, np.arange(len(images)), loss, recipe, compute, np.random.default_rng(SEED))
    print(f"Distilled {backbone} into {path}, with a mean square error of {left:.2f}", file=sys.stderr)
    save_file(weights_of(student), path)
