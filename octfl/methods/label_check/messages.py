"""The requests and replies of the label check. Up to the verdict, the coordinator uses only the replies' sums."""

from typing import Annotated

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, CountTable, ForSites, PerSite, Shape
from octfl.methods.ridge.histograms import BINS
from octfl.methods.ridge.messages import ByClass, Derivatives, Pooled

_SHRINKAGE_TO_EQUAL_SHARES = 0.3


class LabelSummary(Record):
    """What the check begins from.

    Attributes:
        patients: The site's number of patients with each label.
        weights: Each label's weight in the class sums.
        separation: A histogram with one count, for how well the site's labels separate its scans.
    """

    patients: Annotated[ByClass, Shape(1)] = {}
    weights: Annotated[ByClass, Shape(1)] = {}
    separation: Annotated[Aggregate | None, Shape(BINS)] = None


class Beginning(Record):
    """How the sites are to begin.

    Attributes:
        judged_classes: Shape (C,). Whether enough patients have each label for its scans to be judged.
        leverage: The histogram of leverage at all sites.
        separation: The histogram of the sites' separations.
    """

    judged_classes: np.ndarray
    leverage: np.ndarray
    separation: np.ndarray


class Classifier(Record):
    """The classifier of one pass, and how the sites are to use it.

    Attributes:
        sums: Shape (D, C). The class sums B of all sites, sealed from the coordinator.
        class_weights: Shape (C,). Each class's total weight in B.
        scale: Shape (C,). Multiplies the columns of B.
        renaming: How the classes are renamed after that. `matrix` has the new names.
        matrix: Shape (C, C). The calibration matrix M.
        number: The pass's number, from 0.
        case_calibration: Shape (C + 2,). The calibration of whole cases, where there are enough to fit one.
    """

    sums: Pooled
    class_weights: np.ndarray
    scale: np.ndarray
    renaming: list[int]
    matrix: np.ndarray
    number: int
    case_calibration: np.ndarray | None = None

    def log_shares(self) -> np.ndarray:
        """The logs of the classes' shares at all sites, (C,).

        They are shrunk towards equal shares. Dividing by a share near 0 would make every scan look like that class.
        """
        weights = (self.class_weights * self.scale)[self.renaming]
        shares = weights / max(weights.sum(), 1e-12)
        return np.log(shares * (1 - _SHRINKAGE_TO_EQUAL_SHARES) + _SHRINKAGE_TO_EQUAL_SHARES / len(weights))


class Pass(Record):
    """A site's share of the next classifier.

    Attributes:
        sums: Its share of B, by class, under its new targets.
        weights: Each class's weight in that share.
        unsettled: 1 if its targets may still change.
        votes: Its say in naming the classes, by recorded class (rows) and found class (columns).
        derivatives: Those of its calibration loss.
        case_derivatives: For each weight of the cases' calibration, the gradient and then its row of the Hessian.
    """

    sums: Annotated[ByClass, Shape("check_inputs"), ForSites] = {}
    weights: Annotated[ByClass, Shape(1)] = {}
    unsettled: int = 0
    votes: Annotated[Aggregate | None, Shape("classes", "classes")] = None
    derivatives: Derivatives = Derivatives()
    case_derivatives: Annotated[Aggregate | None, Shape(lambda c: c + 2, lambda c: c + 3)] = None


class Evidence(Record):
    """What a site's verdict rests on.

    Attributes:
        judged: The number of its labels that could be judged. A case has one.
        patients: The number of patients whom those belong to.
        gain: The log-likelihood of the noisy model, less that of the clean model.
        noise_rate: The estimated share of wrong labels.
        flagged: Whether the gain and the rate both pass their thresholds.
        implausible: Whether it has no peer, and the corrections would empty a class or lack the other sites' support.
        agreement: The share of its scans for which the classifier predicts the recorded label.
        sharpness: The mean probability of the predicted class.
        layered: The share of its scans that have the level layers of a B-scan.
        upright: The share that also have the choroid below those layers.
        separation_z: How far beyond chance its labels separate its scans, as a z-score. None if it has one label.
        leverage: The mean leverage of its scans, which only a copy of them would share.
        disputed: 1 for each class that it names otherwise than the other sites do.
        table: The expected number of scans by recorded label (rows) and true class (columns).
    """

    judged: int = 0
    patients: int = 0
    gain: float = 0
    noise_rate: float = 0
    flagged: bool = False
    implausible: bool = False
    agreement: float = 0
    sharpness: float = 0
    layered: float = 1
    upright: float = 1
    separation_z: float | None = None
    leverage: float = 0
    disputed: Annotated[Aggregate | None, Shape("classes")] = None
    table: Annotated[CountTable | None, Shape("classes", "classes")] = None

    def disputed_classes(self) -> list[int]:
        """The numbers of the `disputed` classes."""
        return np.flatnonzero(self.disputed.values).tolist() if self.disputed else []


class Findings(Record):
    """A site's evidence, and for each class its number of patients and the `class_moments` of its logits."""

    evidence: Annotated[Evidence, PerSite]
    patients: Annotated[ByClass, Shape(1)] = {}
    logit_moments: Annotated[ByClass, Shape(lambda c: c + 1, lambda c: c + 1)] = {}
