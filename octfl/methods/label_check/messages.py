"""The requests and replies of the label check. Up to the verdict, the coordinator uses only the replies' sums."""

from typing import Annotated, Literal

import numpy as np

from octfl.federation.privacy.gate import Aggregate, CountTable, PerSite, Shape, WholeScatter
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.protocol.sums import Sealed
from octfl.federation.protocol.vector import ForSites
from octfl.methods.label_check.calibration import hessian_blocks
from octfl.methods.label_check.renaming import renamings

BINS = 256
_EVEN = 0.3
_EDGES = np.geomspace(1e-4, 1e4, BINS - 1)
Believe = Literal["anchors", "trusted", "unflagged"]
ByClass = dict[int, Aggregate]
ClassSums = Annotated[ByClass, Shape("check_inputs")]
ByRenaming = Annotated[Aggregate | None, Shape(lambda classes: len(renamings(range(classes))))]


def bin_of(values: np.ndarray | float) -> np.ndarray:
    """The numbers of the fixed bins, of equal ratio, that positive values fall in."""
    return np.searchsorted(_EDGES, values)


def quantile_of(histogram: np.ndarray, share: float) -> float:
    """The upper edge of the bin that holds that quantile."""
    return float(_EDGES[min(np.searchsorted(np.cumsum(histogram), histogram.sum() * share), BINS - 2)])


class Holdings(Record):
    """A site's part of a census. It leaves only under masks.

    Attributes:
        alone: Its patients in each class that it could report on by itself.
        small: Those in each of the others.
        sites: 1 if it can report on any class by itself.
        small_sites: If it cannot, 1 for each class that it holds.
        least: Its `min_class_count`.
    """

    alone: Annotated[np.ndarray, Shape("classes")]
    small: Annotated[np.ndarray, Shape("classes")]
    sites: int
    small_sites: Annotated[np.ndarray, Shape("classes")]
    least: Annotated[int, PerSite]


class Moments(Record):
    """Σ w·z and Σ w·z² of the features, each followed by Σ w, and the number of patients with each label."""

    sums: Annotated[Aggregate | None, Shape(2, "check_inputs")] = None
    patients: Annotated[ByClass, Shape(1)] = {}


class Standardisation(Record):
    """x = (z − mean) / scale. `common` marks the labels that enough patients have for their scans to be judged."""

    mean: np.ndarray
    scale: np.ndarray
    common: np.ndarray


class Products(Record):
    """The site's share of Σ w·xxᵀ."""

    scatter: Annotated[Scatter | WholeScatter | None, Shape("check_inputs")] = None


class Pooled(Record):
    """Σ w·xxᵀ over all sites."""

    moments: np.ndarray


class Histograms(Record):
    """The leverage of the site's scans, and a single count for how far apart its classes lie."""

    leverage: Annotated[Aggregate | None, Shape(BINS)] = None
    separation: Annotated[Aggregate | None, Shape(BINS)] = None


class Starts(Record):
    """The histogram of leverage at all sites, and for each start the bins of separation that its anchors lie in."""

    leverage: np.ndarray
    anchors: list[tuple[int, int]]


class Classifier(Record):
    """One start's classifier, and how the sites are to use it.

    Attributes:
        start: The start's number.
        sums: Shape (D, C). B, summed over all sites. Under masks the coordinator cannot read it: the starts and passes
            weigh the sites differently, so that their differences would be single sites' sums.
        scale: Shape (C,). Multiplies B's columns.
        renaming: How the classes are renamed after that. `matrix` has the new names.
        candidate: One more renaming for the sites to try.
        matrix: Shape (C, C). The calibration's M.
        believe: Whose labels the next targets take as right: the start's `anchors`, the `trusted` sites, or those
            and the `unflagged` ones. Elsewhere the targets are the noise model's posteriors.
        case_calibration: Shape (C + 2,). That of whole cases, where they are enough to fit one.
    """

    start: int
    sums: np.ndarray | Sealed
    scale: np.ndarray
    renaming: list[int]
    candidate: list[int]
    matrix: np.ndarray
    believe: Believe
    case_calibration: np.ndarray | None = None

    def masses(self) -> np.ndarray:
        """Shape (C,). The constant feature's sums."""
        return self.sums.last_row if isinstance(self.sums, Sealed) else self.sums[-1]

    def without(self, share: np.ndarray) -> np.ndarray:
        """Shape (D, C). At a site, B less its own share."""
        assert isinstance(self.sums, np.ndarray)
        return self.sums - share

    def shares(self) -> np.ndarray:
        """Shape (C,). The classes' shares at all sites.

        They are drawn towards even ones, or else dividing by them would make every scan look like a vanishing class.
        """
        masses = (self.masses() * self.scale)[self.renaming]
        return (masses / max(masses.sum(), 1e-12)) * (1 - _EVEN) + _EVEN / len(masses)


class Classifiers(Record):
    """The classifier of each start that is still followed."""

    starts: list[Classifier]


class Derivatives(Record):
    """Of the site's calibration loss in M."""

    gradient: Annotated[Aggregate | None, Shape("classes", "classes")] = None
    hessian: Annotated[Aggregate | None, Shape("classes", "classes", lambda c: c * hessian_blocks(c))] = None


class AllDerivatives(Record):
    """The derivatives for each start."""

    starts: list[Derivatives]


class Fit(Record):
    """How one start explains the site's labels.

    Attributes:
        sums: The site's share of B, by class, under its new targets.
        score: Its share of the score by which the best start is chosen.
        blamed: 1 for each renaming that leaves the site with many wrong labels.
        contradicted: The same, at a trusted site.
        wrong: The number of its wrong labels under each renaming.
        votes: Its labels by name (rows) and class (columns), if some renaming makes nearly all of them right.
    """

    sums: ClassSums = {}
    score: float = 0
    blamed: ByRenaming = None
    contradicted: ByRenaming = None
    wrong: ByRenaming = None
    votes: Annotated[CountTable | None, Shape("classes", "classes")] = None


class Fits(Record):
    """The fit of each start."""

    starts: Annotated[list[Fit], ForSites]


class Conclusion(Record):
    """The chosen start's classifier, and the numbers of the renamings that would blame no more sites."""

    classifier: Classifier
    rivals: list[int]


class Transfer(Record):
    """How a site's scans look to a classifier of the other sites alone.

    Attributes:
        leverage: The median leverage of its scans, over that of the other sites' own.
        offset: The share of that leverage which its patients have in common, as another scanner would cause.
        label_auc: How well that classifier ranks the scans by their recorded labels. None if they have only one.
        class_auc: The same, by their likeliest classes.
        agreement: The share of the scans that it gives their recorded label.
    """

    leverage: float
    offset: float
    label_auc: float | None
    class_auc: float | None
    agreement: float


class Evidence(Record):
    """What a site's verdict rests on.

    Attributes:
        judged: The number of its scans that could be judged.
        patients: The number of patients whom they show.
        gain: The noise matrix's gain in log-likelihood over the clean model.
        noise_rate: The estimated share of wrong labels.
        flagged: Whether both pass their thresholds.
        contested: Whether a rival renaming would change who is blamed here.
        agreement: The share of its scans that look most like their own label.
        sharpness: The mean probability of a scan's likeliest class, from its looks alone.
        layered: The share of its scans that have the level layers of a B-scan.
        upright: The share that also have the choroid below them.
        separation_z: How far beyond chance its scans with the same label look alike. None if it has one label.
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
    """A site's evidence, and by class its number of patients and the moments of its logits, 1 and then l."""

    evidence: Annotated[Evidence, PerSite]
    patients: Annotated[ByClass, Shape(1)] = {}
    logits: Annotated[ByClass, Shape(lambda c: c + 1, lambda c: c + 1)] = {}
