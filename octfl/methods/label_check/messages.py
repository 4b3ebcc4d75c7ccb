"""The requests and replies of the label check. Up to the verdict, the coordinator uses only the replies' sums.

The check alternates between the classifier and the sites' noise models. That has local optima, so it follows several
*starts* at once. Each start begins by believing the labels of some sites, its *anchors*.
"""

from typing import Annotated, Literal

import numpy as np

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, CountTable, ForSites, PerSite, Shape
from octfl.federation.protocol.sums import Sealed
from octfl.methods.label_check.renaming import renamings
from octfl.methods.ridge.histograms import BINS
from octfl.methods.ridge.messages import ByClass, Derivatives

_SHRINKAGE_TO_EQUAL_SHARES = 0.3
Believe = Literal["anchors", "trusted", "unflagged"]
ByRenaming = Annotated[Aggregate | None, Shape(lambda classes: len(renamings(range(classes))))]


class LabelSummary(Record):
    """What the starts are chosen from.

    Attributes:
        patients: The site's number of patients with each label.
        separation: A histogram with one count, for the site's `class_separation`.
    """

    patients: Annotated[ByClass, Shape(1)] = {}
    separation: Annotated[Aggregate | None, Shape(BINS)] = None


class Starts(Record):
    """How the sites are to begin.

    Attributes:
        judged_classes: Shape (C,). Whether enough patients have each label for its scans to be judged.
        leverage: The histogram of leverage at all sites.
        anchors: For each start, the lowest and highest bin of class separation that makes a site an anchor.
    """

    judged_classes: np.ndarray
    leverage: np.ndarray
    anchors: list[tuple[int, int]]


class Classifier(Record):
    """One start's classifier, and how the sites are to use it.

    Attributes:
        start: The start's number.
        sums: Shape (D, C). The class sums B of all sites. Under masks they are sealed from the coordinator: starts
            and passes weigh the sites differently, so their differences would give single sites' sums.
        scale: Shape (C,). Multiplies the columns of B.
        renaming: How the classes are renamed after that. `matrix` has the new names.
        candidate: One more renaming for the sites to try.
        matrix: Shape (C, C). The calibration matrix M.
        believe: Whose labels the next targets take as right: the start's `anchors`, the `trusted` sites, or those
            and the `unflagged` ones. At the other sites, the targets are the noise model's posteriors.
        case_calibration: Shape (C + 2,). The calibration of whole cases, where there are enough to fit one.
    """

    start: int
    sums: np.ndarray | Sealed
    weights: np.ndarray
    scale: np.ndarray
    renaming: list[int]
    candidate: list[int]
    matrix: np.ndarray
    believe: Believe
    case_calibration: np.ndarray | None = None

    def class_weights(self) -> np.ndarray:
        """Each class's total weight in B, up to a constant factor. It is never sealed. Shape (C,)."""
        return self.weights

    def unsealed_sums(self) -> np.ndarray:
        """B, which a site always receives as an array."""
        assert isinstance(self.sums, np.ndarray)
        return self.sums

    def class_shares(self) -> np.ndarray:
        """The classes' shares at all sites, (C,).

        They are shrunk towards equal shares. Dividing by a share near 0 would make every scan look like that class.
        """
        weights = (self.class_weights() * self.scale)[self.renaming]
        shares = weights / max(weights.sum(), 1e-12)
        return shares * (1 - _SHRINKAGE_TO_EQUAL_SHARES) + _SHRINKAGE_TO_EQUAL_SHARES / len(weights)


class Classifiers(Record):
    """The classifier of each start that is still followed."""

    starts: list[Classifier]


class StartDerivatives(Record):
    """The calibration's derivatives for each start."""

    starts: list[Derivatives]


class StartFit(Record):
    """How one start explains a site's labels.

    Attributes:
        sums: The site's share of B, by class, under its new targets.
        score: Its share of the score by which the best start is chosen.
        blamed: 1 for each renaming that leaves the site with many wrong labels.
        contradicted: The same, but 0 unless the site is trusted.
        wrong: The number of its wrong labels under each renaming.
        votes: Its counts by label (rows) and class (columns), if some renaming makes nearly all labels right.
    """

    sums: Annotated[ByClass, Shape("check_inputs"), ForSites] = {}
    weights: Annotated[ByClass, Shape(1)] = {}
    score: float = 0
    blamed: ByRenaming = None
    contradicted: ByRenaming = None
    wrong: ByRenaming = None
    votes: Annotated[CountTable | None, Shape("classes", "classes")] = None


class StartFits(Record):
    """The fit of each start."""

    starts: list[StartFit]


class Conclusion(Record):
    """The chosen start's classifier, and its `rivals`: the numbers of the renamings that blame no more sites."""

    classifier: Classifier
    rivals: list[int]


class Transfer(Record):
    """How a classifier that is fitted to the other sites alone does on a site's scans.

    Attributes:
        leverage: The median leverage of its scans, over that of the other sites' own scans.
        offset: The share of that leverage which its patients have in common, as another scanner would cause.
        label_auc: That classifier's AUC for the recorded labels. None if the site has too few of a second label.
        class_auc: Its AUC for the scans' likeliest classes.
        agreement: The share of the scans for which it predicts the recorded label.
    """

    leverage: float
    offset: float
    label_auc: float | None
    class_auc: float | None
    agreement: float


class Evidence(Record):
    """What a site's verdict rests on.

    Attributes:
        judged: The number of its labels that could be judged. A case has one.
        patients: The number of patients whom those belong to.
        gain: The log-likelihood of the noisy model, less that of the clean model.
        noise_rate: The estimated share of wrong labels.
        flagged: Whether the gain and the rate both pass their thresholds.
        contested: Whether a rival renaming would change whether this site is blamed.
        agreement: The share of its scans for which the classifier predicts the recorded label.
        sharpness: The mean probability of the predicted class.
        layered: The share of its scans that have the level layers of a B-scan.
        upright: The share that also have the choroid below those layers.
        separation_z: The z-score of its class separation among shuffled labels. None if it has one label.
        transfer: How the other sites' classifier does here.
        table: The expected number of scans by recorded label (rows) and true class (columns).
    """

    judged: int = 0
    patients: int = 0
    gain: float = 0
    noise_rate: float = 0
    flagged: bool = False
    contested: bool = False
    agreement: float = 0
    sharpness: float = 0
    layered: float = 1
    upright: float = 1
    separation_z: float | None = None
    transfer: Transfer | None = None
    table: Annotated[CountTable | None, Shape("classes", "classes")] = None


class Findings(Record):
    """A site's evidence, and for each class its number of patients and the `class_moments` of its logits."""

    evidence: Annotated[Evidence, PerSite]
    patients: Annotated[ByClass, Shape(1)] = {}
    logit_moments: Annotated[ByClass, Shape(lambda c: c + 1, lambda c: c + 1)] = {}
