"""The components that an exported MONAI bundle's `inference.json` names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from monai.inferers import Inferer

from octfl.data.preprocess.transforms import PrepareScan
from octfl.data.records import Preparation
from octfl.inference.results import by_scan, by_volume
from octfl.inference.scans import PreparedScans
from octfl.models.backbones import Classifier, TorchvisionClassifier
from octfl.models.heads import HEADS, Shapes
from octfl.models.referral import Referral
from octfl.models.volume_rule import VolumeRule
from octfl.storage.files import read_mapping, require_new
from octfl.storage.versions import Version

__all__ = ["CsvEvaluator", "Preparation", "PrepareScan", "PreparedScans", "classifier"]


def classifier(backbone: str, classes: int, size: int, head: str, shapes: Shapes) -> Classifier:
    """Build an untrained network, with a head of that kind for tensors of those shapes. It takes any `size`."""
    network = TorchvisionClassifier(backbone, classes)
    network.replace_head(HEADS[head], shapes)
    return network


@dataclass
class CsvEvaluator:
    """An evaluator that classifies a dataset into a CSV file. Unlike MONAI's own, it needs no Ignite."""

    description: str
    dataset: PreparedScans
    dataloader: Iterable[torch.Tensor]
    network: torch.nn.Module
    weights: Mapping[str, torch.Tensor]
    device: torch.device
    inferer: Inferer
    postprocessing: Callable[[torch.Tensor], torch.Tensor]
    output_dir: str
    per_volume: bool = False

    def run(self) -> None:
        """Write `predictions.csv`, which must be new, in `output_dir`."""
        out = Path(self.output_dir, "predictions.csv")
        inventory = self.dataset.inventory
        require_new(out, "Choose another --output_dir")
        self.network.load_state_dict(self.weights)
        with torch.inference_mode(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            logits = torch.cat([self.inferer(batch.to(self.device), self.network.eval()) for batch in self.dataloader])
            found = self.postprocessing(logits).cpu().numpy()
        record = read_mapping(Path(self.description), Version.MODEL)
        referral = Referral.from_record(record)
        if self.per_volume:
            rows = by_volume(inventory, record["classes"], found, VolumeRule.from_record(record), referral=referral)
        else:
            rows = by_scan(inventory, record["classes"], found, referral=referral)
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("w", encoding="utf-8", newline="") as file:
            rows.write_csv(file)
