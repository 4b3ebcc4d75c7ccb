"""Classifying scans with an exported model in ONNX Runtime."""

import argparse
import json
import sys
from os import PathLike
from pathlib import Path

import numpy as np
import onnxruntime

from octfl.common.errors import OctflError
from octfl.common.progress import in_batches
from octfl.data.preprocess.retina import prepare
from octfl.data.records import Preparation
from octfl.inference.results import Predictions, by_scan, by_volume
from octfl.inference.scans import PreparedScans
from octfl.models.referral import Referral
from octfl.models.volume_rule import VolumeRule

__all__ = ["OnnxModel", "main"]


class OnnxModel:
    """An exported `.onnx` file, which names its own classes, preparation, and rules for volumes and referral."""

    def __init__(self, path: str | PathLike[str] | bytes) -> None:
        self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        described = json.loads(self.session.get_modelmeta().custom_metadata_map["octfl"])
        self.classes: list[str] = described["classes"]
        self.preparation = Preparation(described["prepare"], described["image_size"])
        self.volume_rule = VolumeRule.from_record(described)
        self.referral = Referral.from_record(described)

    def prepare(self, scan: np.ndarray, depth: float | None = None) -> np.ndarray:
        """Turn a B-scan, (H, W) from 0 to 1 and `depth` millimetres deep, into the network's input, (1, S, S)."""
        return prepare(scan.astype(np.float32), self.preparation, depth)[None] / np.float32(255)

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """Compute the probabilities, (B, C), of prepared scans, (B, 1, S, S)."""
        return self.session.run(["probabilities"], {"images": images})[0]

    def predict(
        self, data: str | PathLike[str], reading: str | PathLike[str] | None = None, *, per_volume: bool = False
    ) -> Predictions:
        """Classify every scan, or volume, of a file or folder. `reading` is a YAML file of reading options."""
        scans = PreparedScans(Path(data), self.preparation, reading)
        parts = in_batches(range(len(scans)), 16, "Classifying scans")
        found = [self.probabilities(np.stack([scans[i] for i in part])) for part in parts]
        if per_volume:
            return by_volume(
                scans.inventory, self.classes, np.concatenate(found), self.volume_rule, referral=self.referral
            )
        return by_scan(scans.inventory, self.classes, np.concatenate(found), referral=self.referral)


def main(model: Path) -> None:
    """Print the CSV for the scans that the command line names."""
    parser = argparse.ArgumentParser(description="Print each scan's predicted class and probabilities as CSV.")
    parser.add_argument("data", type=Path, help="a scan, or a folder of scans")
    parser.add_argument("--reading", metavar="FILE", help="a YAML file of reading options, such as a crop")
    parser.add_argument("--model", type=Path, default=model, help="the .onnx file, if it has moved")
    parser.add_argument("--per-volume", action="store_true", help="one row for each volume")
    arguments = parser.parse_args()
    if not arguments.model.is_file():
        parser.error(f"{arguments.model} is missing. Give its path with --model.")
    try:
        found = OnnxModel(arguments.model).predict(arguments.data, arguments.reading, per_volume=arguments.per_volume)
    except OctflError as error:
        parser.error(str(error))
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    found.write_csv(sys.stdout)
