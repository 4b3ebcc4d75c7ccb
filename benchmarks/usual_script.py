"""FedAvg as it is usually written, without octfl: ImageFolder, decoding in every epoch, float32.

It gets what such a script would: every core for PyTorch, and loader workers that outlive the epoch.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms


def network(name: str, classes: int) -> nn.Module:
    """SqueezeNet 1.1, or the first three stages of ResNet-18, from random weights."""
    if name == "squeezenet1_1":
        return models.squeezenet1_1(num_classes=classes)
    resnet = models.resnet18()
    resnet.layer4, resnet.fc = nn.Identity(), nn.Linear(256, classes)
    return resnet


def loader(folder: Path, classes: list[str], workers: int, training: bool) -> DataLoader:
    """Batches of 32 at 128 pixels."""
    steps = [transforms.Resize((128, 128)), *[transforms.RandomHorizontalFlip()] * training]
    steps += [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    dataset.samples = [(path, classes.index(dataset.classes[c])) for path, c in dataset.samples]
    return DataLoader(dataset, 32, shuffle=training, num_workers=workers, persistent_workers=workers > 0)


def main() -> None:
    """Train, and print the test accuracy after each round."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("federation", type=Path)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    classes = sorted(path.name for path in (arguments.federation / "test").iterdir() if path.is_dir())
    sites = [loader(folder, classes, arguments.workers, True) for folder in sorted(arguments.federation.glob("site-*"))]
    test = loader(arguments.federation / "test", classes, arguments.workers, False)
    sizes = [len(site.dataset) for site in sites]  # type: ignore[arg-type]
    shared = network(arguments.backbone, len(classes))
    for _ in range(arguments.rounds):
        states = []
        for site in sites:
            model = copy.deepcopy(shared).train()
            optimiser = torch.optim.Adam(model.parameters(), 3e-4, weight_decay=5e-4)
            for images, labels in site:
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimiser.step()
            states.append(model.state_dict())
        shared.load_state_dict(
            {k: sum(s[k] * n for s, n in zip(states, sizes, strict=True)) / sum(sizes) for k in states[0]}
        )
        with torch.no_grad():
            hits = torch.cat([shared.eval()(images).argmax(dim=1) == labels for images, labels in test])
        print(hits.float().mean().item(), flush=True)


if __name__ == "__main__":
    main()
