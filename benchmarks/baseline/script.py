"""FedAvg as it is usually written, without octfl: ImageFolder, RGB, decoding in every epoch, float32.

It gets what such a script would: a GPU if there is one, every core for PyTorch, and loader workers that outlive the
epoch. `client.py` runs the same training under NVFlare.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

IMAGE_SIZE = 128
BATCH_SIZE = 32
LEARNING_RATE = 3e-4
WEIGHT_DECAY = 5e-4
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Network(nn.Sequential):
    """ResNet-18, or for `resnet18-lite` its first three stages, with a linear head."""

    def __init__(self, backbone: str, classes: int) -> None:
        layers = list(models.resnet18().children())[:8]
        width = 512
        if backbone == "resnet18-lite":
            layers.pop()
            width = 256
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments of this script, and of the NVFlare job and its client."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("federation", type=Path)
    arguments.add_argument("--backbone", required=True)
    arguments.add_argument("--weights", type=Path, required=True, help="the network's first state dict")
    arguments.add_argument("--rounds", type=int, required=True)
    arguments.add_argument("--workers", type=int, default=2, help="of each data loader")
    return arguments


def site_names(federation: Path) -> list[str]:
    """List the sites, in order."""
    return sorted(folder.name for folder in federation.glob("site-*"))


def class_names(federation: Path) -> list[str]:
    """List the classes that any site holds, in order."""
    return sorted({folder.name for folder in federation.glob("site-*/*") if folder.is_dir()})


def loader(arguments: argparse.Namespace, folder: str, part: slice = slice(None)) -> DataLoader:
    """Batches of a site's scans, shuffled and flipped, or of `part` of the test set."""
    training = folder != "test"
    classes = class_names(arguments.federation)
    steps = [transforms.Resize((IMAGE_SIZE, IMAGE_SIZE))]
    if training:
        steps.append(transforms.RandomHorizontalFlip())
    steps += [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    dataset = datasets.ImageFolder(arguments.federation / folder, transforms.Compose(steps))
    dataset.samples = [(path, classes.index(dataset.classes[c])) for path, c in dataset.samples[part]]
    return DataLoader(
        dataset,
        BATCH_SIZE,
        shuffle=training,
        num_workers=arguments.workers,
        persistent_workers=arguments.workers > 0,
    )


def new_network(arguments: argparse.Namespace) -> Network:
    """Build the network with random weights."""
    return Network(arguments.backbone, len(class_names(arguments.federation))).to(DEVICE)


def train(model: nn.Module, batches: DataLoader) -> int:
    """One epoch with a new optimiser. Returns the number of scans."""
    optimiser = torch.optim.Adam(model.train().parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    scans = 0
    for images, labels in batches:
        optimiser.zero_grad()
        logits = model(images.to(DEVICE))
        nn.functional.cross_entropy(logits, labels.to(DEVICE)).backward()
        optimiser.step()
        scans += len(labels)
    return scans


@torch.no_grad()
def accuracy(model: nn.Module, batches: DataLoader) -> float:
    """The share of the scans that the model gets right."""
    hits = [model.eval()(images.to(DEVICE)).argmax(dim=1).cpu() == labels for images, labels in batches]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    """Train, and print the test accuracy after each round."""
    arguments = parser(__doc__).parse_args()
    torch.manual_seed(0)
    sites = [loader(arguments, site) for site in site_names(arguments.federation)]
    test = loader(arguments, "test")
    shared = new_network(arguments)
    shared.load_state_dict(torch.load(arguments.weights))
    for _ in range(arguments.rounds):
        trained = [copy.deepcopy(shared) for _ in sites]
        sizes = [train(model, site) for model, site in zip(trained, sites, strict=True)]
        states = [model.state_dict() for model in trained]
        average = {
            name: sum(state[name] * size for state, size in zip(states, sizes, strict=True)) / sum(sizes)
            for name in states[0]
        }
        shared.load_state_dict(average)
        print("test accuracy", accuracy(shared, test), flush=True)


if __name__ == "__main__":
    main()
