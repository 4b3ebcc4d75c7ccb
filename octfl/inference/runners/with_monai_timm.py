"""The components of a MONAI bundle whose encoder is one of timm's or a frozen trunk. Only these need timm."""

from octfl.inference.runners.with_monai import CsvEvaluator, Preparation, PreparedScans, PrepareScan
from octfl.models.backbones import Classifier
from octfl.models.frozen import FROZEN, frozen_classifier
from octfl.models.heads import HEADS, Shapes
from octfl.models.timm_networks import TimmClassifier

__all__ = ["CsvEvaluator", "Preparation", "PrepareScan", "PreparedScans", "classifier"]


def classifier(backbone: str, classes: int, size: int, head: str, shapes: Shapes) -> Classifier:
    """Build an untrained network for images of that side, with a head of that kind for tensors of those shapes."""
    network: Classifier
    if backbone.startswith(FROZEN):
        network = frozen_classifier(backbone, classes, HEADS[head])
    else:
        network = TimmClassifier(backbone, classes, size)
    network.replace_head(HEADS[head], shapes)
    return network
