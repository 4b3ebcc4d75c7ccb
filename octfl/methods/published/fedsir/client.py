"""The FedSIR family at a site: its steps."""

from typing import Annotated

import numpy as np
import torch

from octfl.audit.proposal import Proposal
from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import Training, label_loss, logit_offset, trained
from octfl.methods.common.averaging import Update
from octfl.methods.published.fedsir import spectral
from octfl.methods.published.fedsir.relabelling import relabel
from octfl.methods.published.fedsir.settings import FedSirSettings, StageOneSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch, features
from octfl.training.losses import cross_entropy, distillation

_PREFERRED_MIN_SCANS = 20  # smaller classes are compared only if the site lacks two of this size
_TEMPERATURE = 0.8
_SETTLED_KEY = "settled"


class StageOneRequest(Training):
    """A request to train locally in Stage I.

    Attributes:
        compare_classes: Whether to report how similar the classes' dominant feature directions are.
        balance_classes: Whether to oversample the classes to one size for that comparison.
    """

    learning_rate: float
    compare_classes: bool
    balance_classes: bool


class StageOneReply(Record):
    """A site's Stage I model, and if it has two classes to compare, their similarities and three descriptors."""

    update: Update
    descriptors: Annotated[Aggregate | None, Shape(3)] = None
    similarity: Annotated[Aggregate | None, Shape("classes", "classes")] = None


class Spectra(Record):
    """A clean site's spectrum of each class."""

    by_class: dict[int, spectral.ClassSpectrum]


class SubspaceRequest(Model):
    """A request to relabel: the clean reference model, and the class subspaces in its features."""

    subspaces: dict[int, spectral.Subspace]


class StageTwoRequest(Training):
    """A request to train in Stage II, with the share of distillation in the loss of an unsettled scan."""

    distillation_weight: float


class SettledScans(Record):
    """A mask, (N,), of the scans whose label in force agrees with the latest relabelling. A proposal does not count."""

    scans: np.ndarray


def _comparable_classes(site: Site[StageOneSettings]) -> np.ndarray:
    has_enough_patients = site.class_patients() >= site.min_class_count
    large_classes = np.flatnonzero(has_enough_patients & (site.class_counts() >= _PREFERRED_MIN_SCANS))
    return large_classes if len(large_classes) >= 2 else np.flatnonzero(has_enough_patients)


def _dominant_directions(
    site: Site[StageOneSettings], model: Classifier, classes: np.ndarray, balance: bool
) -> np.ndarray:
    """The first singular direction of each class's features, (len(classes), D)."""
    scan_features = features(model, site.images, site.compute)
    largest_count = site.class_counts().max()
    rng = site.rng("balance")
    directions = []
    for label in classes:
        scans = np.flatnonzero(site.labels.current == label)
        if balance:
            scans = np.concatenate([scans, rng.choice(scans, largest_count - len(scans))])
        directions.append(spectral.first_direction(scan_features[scans]))
    return np.stack(directions)


@Step
def train_alone(site: Site[StageOneSettings], request: StageOneRequest) -> StageOneReply:
    """Train locally in Stage I, and report how similar the classes' dominant directions then are."""
    model = site.model(request.weights)
    update = trained(
        site,
        model,
        label_loss(site, request.logit_adjust),
        epochs=site.settings.stage1_epochs,
        learning_rate=request.learning_rate,
        weight_decay=site.settings.stage1_weight_decay,
    )
    classes = _comparable_classes(site)
    if not request.compare_classes or len(classes) < 2:
        return StageOneReply(update=update)
    directions = _dominant_directions(site, model, classes, request.balance_classes)
    similarity = np.zeros((site.classes, site.classes))
    similarity[np.ix_(classes, classes)] = np.abs(directions @ directions.T)
    counts = site.class_counts()[classes]
    patients = site.class_patients()[classes].min()
    return StageOneReply(
        update=update,
        descriptors=Aggregate(count=counts.sum(), values=spectral.descriptors(directions), patients=patients),
        similarity=Aggregate(count=counts.min(), values=similarity, patients=patients),
    )


@Step
def describe_classes(site: Site[FedSirSettings], request: Model) -> Spectra:
    """Report a clean site's spectrum of each class, under the reference model."""
    settings = site.settings
    labels = site.labels.current
    scan_features = features(site.model(request.weights), site.images, site.compute)
    spectra = {}
    for label in np.flatnonzero(site.class_counts()).tolist():
        spectra[label] = spectral.class_spectrum(
            scan_features[labels == label], settings.principal_rank, principal=settings.full_residual
        )
    return Spectra(by_class=spectra)


@Step
def relabel_scans(site: Site[FedSirSettings], request: SubspaceRequest) -> Empty:
    """Relabel a noisy site's scans, afresh from the given labels."""
    settings = site.settings
    reference = site.model(request.weights)
    scan_features = features(reference, site.images, site.compute)
    with torch.inference_mode():
        logits = reference.head(site.compute.tensor(scan_features)) + logit_offset(site, settings.logit_adjust)
    found = relabel(
        scan_features,
        logits.softmax(dim=1).cpu().numpy(),
        site.labels.given,
        request.subspaces,
        margin=settings.relabel_margin or 0,
        confidence=settings.reference_confidence,
    )
    reason = "Compared with the clean sites' classes by main direction and by residual."
    site.labels.propose(Proposal(found.labels, reason, found.scores, model_hash(request.weights), found.suspects))
    site.remember(_SETTLED_KEY, SettledScans(scans=found.settled & (site.labels.current == found.labels)))
    return Empty()


@Step
def train_distilling(site: Site[FedSirSettings], request: StageTwoRequest) -> Update:
    """Train in Stage II. Unsettled scans also distil from the global model as it was received."""
    settled = site.recall(_SETTLED_KEY, SettledScans)
    is_unsettled = ~settled.scans if settled else np.ones(len(site.images), dtype=bool)
    teacher = site.model(request.weights, "teacher").eval() if request.distillation_weight else None
    labels = site.labels.current
    offset = logit_offset(site, request.logit_adjust)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images) + offset
        losses = cross_entropy(logits, batch.take(labels))
        if teacher is None or not is_unsettled[batch.scans].any():
            return losses
        rows = site.compute.tensor(np.flatnonzero(is_unsettled[batch.scans]))
        with torch.no_grad():
            teacher_logits = teacher(batch.images[rows])
        # In those rows: (1 - weight) * cross entropy + weight * distillation.
        difference = distillation(logits[rows], teacher_logits, _TEMPERATURE) - losses[rows]
        return losses.index_add(0, rows, difference, alpha=request.distillation_weight)

    return trained(site, site.model(request.weights), loss)
