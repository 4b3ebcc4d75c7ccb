"""The site's steps in the FedSIR family."""

from typing import Annotated

import numpy as np
import torch

from octfl.audit.store import Proposal
from octfl.federation.client.gate import Aggregate, Shape
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.common.averaging import Update
from octfl.methods.fedavg import Training, label_loss, logit_offset, trained
from octfl.methods.fedsir import spectral
from octfl.methods.fedsir.settings import FedSirSettings, StageOneSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch, features
from octfl.training.losses import cross_entropy, distillation

_DESCRIBED_FROM = 20
_TEMPERATURE = 0.8


class StageOne(Training):
    """Train alone. Then, if `describe`, say how alike the classes look, oversampled to one size if `balance`."""

    learning_rate: float
    describe: bool
    balance: bool


class Description(Record):
    """A site's Stage I model, and if it has two classes to compare, their similarities and three descriptors."""

    update: Update
    descriptors: Annotated[Aggregate | None, Shape(3)] = None
    similarity: Annotated[Aggregate | None, Shape("classes", "classes")] = None


class Spectra(Record):
    """A clean site's view of each class."""

    by_class: dict[int, spectral.ClassSpectrum]


class References(Model):
    """The clean reference model, and the class subspaces in its features."""

    subspaces: dict[int, spectral.Subspace]


class Distilling(Training):
    """`weight` is the share of distillation in the loss of an unsettled scan."""

    weight: float


class Settled(Record):
    """Shape (N,). The scans whose label the latest refresh settled."""

    scans: np.ndarray


def _describe(site: Site[StageOneSettings], model: Classifier, balance: bool) -> dict[str, Aggregate]:
    counts = site.class_counts()
    classes = np.flatnonzero(counts >= max(_DESCRIBED_FROM, site.min_class_count))
    if len(classes) < 2:
        classes = np.flatnonzero(counts >= site.min_class_count)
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
    return {
        "descriptors": Aggregate(count=counts[classes].sum(), values=spectral.descriptors(stacked)),
        "similarity": Aggregate(count=counts[classes].min(), values=similarity),
    }


@Step
def train_alone(site: Site[StageOneSettings], request: StageOne) -> Description:
    """Stage I."""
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
    return Description(update=update, **described)


@Step
def describe_classes(site: Site[FedSirSettings], request: Model) -> Spectra:
    """At a clean site: the main and residual directions of each class, under the reference model."""
    z, labels = features(site.model(request.weights), site.images, site.compute), site.labels.current
    rank = site.settings.principal_rank
    return Spectra(
        by_class={c: spectral.class_spectrum(z[labels == c], rank) for c in range(site.classes) if c in labels}
    )


@Step
def relabel_scans(site: Site[FedSirSettings], request: References) -> Empty:
    """At a noisy site: start again from the given labels, and propose those that the subspaces agree on."""
    z = features(site.model(request.weights), site.images, site.compute)
    labels, settled, scores = spectral.relabel(z, site.labels.given, request.subspaces)
    reason = "Compared with the clean sites' classes by main direction and by residual."
    site.labels.propose(Proposal(labels, reason, scores, model_hash(request.weights)))
    site.remember("settled", Settled(scans=settled))
    return Empty()


@Step
def train_distilling(site: Site[FedSirSettings], request: Distilling) -> Update:
    """Stage II. Unsettled scans also learn from the global model as it was received."""
    settled = site.recall("settled", Settled)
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
