"""The FedSIR family at a site: its steps."""

from typing import Annotated

import numpy as np
import torch

from octfl.audit.store import Proposal
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import Training, label_loss, logit_offset, trained
from octfl.methods.common.averaging import Update
from octfl.methods.published.fedsir import spectral
from octfl.methods.published.fedsir.settings import FedSirSettings, StageOneSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch, features
from octfl.training.losses import cross_entropy, distillation

_DESCRIBED_FROM = 20
_TEMPERATURE = 0.8


class StageOneRequest(Training):
    """A request to train alone and, if `describe`, compare the classes, oversampled to one size if `balance`."""

    learning_rate: float
    describe: bool
    balance: bool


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
    """A request to train in Stage II. `weight` is the share of distillation in the loss of an unsettled scan."""

    weight: float


class SettledScans(Record):
    """A mask, (N,), of the scans whose label in force the latest refresh bore out. A mere proposal settles nothing."""

    scans: np.ndarray


def _describe(site: Site[StageOneSettings], model: Classifier, balance: bool) -> dict[str, Aggregate]:
    counts, patients = site.class_counts(), site.class_patients()
    classes = np.flatnonzero((counts >= _DESCRIBED_FROM) & (patients >= site.min_class_count))
    if len(classes) < 2:
        classes = np.flatnonzero(patients >= site.min_class_count)
    if len(classes) < 2:
        return {}
    z, rng, directions = features(model, site.images, site.compute), site.rng("balance"), []
    for c in classes:
        scans = np.flatnonzero(site.labels.current == c)
        if balance:
            scans = np.concatenate([scans, rng.choice(scans, counts.max() - len(scans))])
        directions.append(spectral.first_direction(z[scans]))
    stacked, similarity = np.stack(directions), np.zeros((site.classes, site.classes))
    similarity[np.ix_(classes, classes)] = np.abs(stacked @ stacked.T)
    fewest = patients[classes].min()
    return {
        "descriptors": Aggregate(count=counts[classes].sum(), values=spectral.descriptors(stacked), patients=fewest),
        "similarity": Aggregate(count=counts[classes].min(), values=similarity, patients=fewest),
    }


@Step
def train_alone(site: Site[StageOneSettings], request: StageOneRequest) -> StageOneReply:
    """Train alone in Stage I, and describe how alike the classes then look."""
    model = site.model(request.weights)
    update = trained(
        site,
        model,
        label_loss(site, request.logit_adjust),
        epochs=site.settings.stage1_epochs,
        learning_rate=request.learning_rate,
        weight_decay=site.settings.stage1_weight_decay,
    )
    described = _describe(site, model, request.balance) if request.describe else {}
    return StageOneReply(update=update, **described)


@Step
def describe_classes(site: Site[FedSirSettings], request: Model) -> Spectra:
    """Report a clean site's directions of each class, under the reference model."""
    z, labels = features(site.model(request.weights), site.images, site.compute), site.labels.current
    rank, principal = site.settings.principal_rank, site.settings.full_residual
    held = [c for c in range(site.classes) if c in labels]
    return Spectra(by_class={c: spectral.class_spectrum(z[labels == c], rank, principal=principal) for c in held})


@Step
def relabel_scans(site: Site[FedSirSettings], request: SubspaceRequest) -> Empty:
    """Relabel a noisy site's scans, afresh from the given labels, where alignment and residual agree."""
    z = features(site.model(request.weights), site.images, site.compute)
    labels, settled, scores = spectral.relabel(z, site.labels.given, request.subspaces, site.settings.relabel_margin)
    reason = "Compared with the clean sites' classes by main direction and by residual."
    site.labels.propose(Proposal(labels, reason, scores, model_hash(request.weights)))
    site.remember("settled", SettledScans(scans=settled & (site.labels.current == labels)))
    return Empty()


@Step
def train_distilling(site: Site[FedSirSettings], request: StageTwoRequest) -> Update:
    """Train in Stage II. Unsettled scans also learn from the global model as it was received."""
    settled = site.recall("settled", SettledScans)
    unsettled = ~settled.scans if settled else np.ones(len(site.images), dtype=bool)
    teacher = site.model(request.weights, "teacher").eval() if request.weight else None
    labels, offset, tensor = (site.labels.current, logit_offset(site, request.logit_adjust), site.compute.tensor)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images) + offset
        losses = cross_entropy(logits, batch.take(labels))
        if teacher is None or not unsettled[batch.scans].any():
            return losses
        rows = tensor(np.flatnonzero(unsettled[batch.scans]))
        with torch.no_grad():
            taught = teacher(batch.images[rows])
        return losses.index_add(
            0, rows, distillation(logits[rows], taught, _TEMPERATURE) - losses[rows], alpha=request.weight
        )

    return trained(site, site.model(request.weights), loss)
