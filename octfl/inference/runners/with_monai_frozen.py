"""The components of a MONAI bundle whose model is a frozen trunk. Only such a bundle needs timm."""

from octfl.inference.runners.with_monai import CsvEvaluator, Preparation, PreparedScans, PrepareScan
from octfl.models.frozen import FrozenClassifier

__all__ = ["CsvEvaluator", "FrozenClassifier", "Preparation", "PrepareScan", "PreparedScans"]
