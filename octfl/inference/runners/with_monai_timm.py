"""The components of a MONAI bundle whose backbone is one of timm's. Such a bundle needs timm."""

from collections.abc import Mapping, Sequence

from octfl.inference.runners.with_monai import CsvEvaluator, Preparation, PreparedScans, PrepareScan, with_shaped_head
from octfl.models.backbones import Classifier
from octfl.models.timm_networks import TimmClassifier

__all__ = ["CsvEvaluator", "Preparation", "PrepareScan", "PreparedScans", "classifier"]


def classifier(backbone: str, classes: int, head: Mapping[str, Sequence[int]], size: int) -> Classifier:
    """Build an untrained network for images of that side, whose head has tensors of these names and shapes."""
    return with_shaped_head(TimmClassifier(backbone, classes, size), head)
