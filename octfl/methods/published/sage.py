"""SAGE (Liu et al., CVPR 2025): sure predictions are the targets of unlabelled scans, as far as two models agree."""

from collections.abc import Callable
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch.nn import functional

from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.federation.step import Step, also_without_labels
from octfl.methods.baselines.fedavg import averaged, label_loss, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.views import strong_view
from octfl.methods.settings import SageSettings
from octfl.models.backbones import Classifier
from octfl.models.weights import weights_of
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy

_HALVING_GAP = 0.05
"""The gap between the two models' confidences that halves λ, so κ = ln 2 / 0.05."""


def pseudo_targets(local: torch.Tensor, received: torch.Tensor, threshold: float) -> torch.Tensor:
    """The targets, (B, C), from the probabilities of the site's and of the global model. A masked scan's are zeros."""
    own, shared = local.max(dim=1, keepdim=True), received.max(dim=1, keepdim=True)
    sure = own.values >= threshold
    weight = sure * 0.5 ** ((own.values - shared.values).abs() / _HALVING_GAP)
    classes = torch.arange(local.shape[1], device=local.device)
    targets = weight * (classes == own.indices) + (1 - weight) * (classes == shared.indices)
    return targets * (sure | (shared.values >= threshold))


def pseudo_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The KL divergence from the targets to the predictions, averaged over all scans, the masked ones included."""
    return functional.kl_div(logits.log_softmax(dim=1), targets, reduction="batchmean")


def _dealer(scans: np.ndarray, rng: np.random.Generator) -> Callable[[int], np.ndarray]:
    """Make a function that deals so many of `scans`, or all if they are fewer, and shuffles when they run out."""
    deck = chain.from_iterable(map(rng.permutation, repeat(scans)))
    return lambda count: np.fromiter(islice(deck, min(count, len(scans))), np.int64)


@also_without_labels
@Step
def train_sage(site: Site[SageSettings], request: Model) -> Update:
    """Train on both kinds of scan. An epoch passes once over the kind that needs more steps, and repeats the other."""
    model, labelled, unlabelled = site.model(request.weights), site.labelled(), site.unlabelled()
    if not len(unlabelled):
        return trained(site, model, label_loss(site, adjust=False))
    settings, compute, labels = site.settings, site.compute, site.labels.current
    received, strong = site.model(request.weights, "teacher").eval(), strong_view(site, "strong")
    ratio, guessed = settings.unlabelled_ratio, compute.tensor(np.zeros(1, np.float32))
    mostly_unlabelled = len(unlabelled) > ratio * len(labelled)
    deal = _dealer(labelled if mostly_unlabelled else unlabelled, site.rng("deal"))

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        if mostly_unlabelled:
            known, bare = deal(-(-len(batch.scans) // ratio)), batch.scans
        else:
            known, bare = batch.scans, deal(ratio * len(batch.scans))
        plain, count = compute.images(site.images[np.concatenate([known, bare])]), len(known)
        weak = batch.augment(plain)
        logits = model(torch.cat([weak[:count], strong(plain[count:])]))
        with torch.no_grad():
            local, shared = (network(weak[count:]).softmax(dim=1) for network in (model, received))
            targets = pseudo_targets(local, shared, settings.pseudo_confidence)
            guessed.add_(targets.sum())
        supervised = cross_entropy(logits[:count], compute.tensor(labels[known])).sum() / max(count, 1)
        return supervised + settings.pseudo_weight * pseudo_loss(logits[count:], targets)

    scans, size = (unlabelled, ratio * settings.batch_size) if mostly_unlabelled else (labelled, settings.batch_size)
    # Without labels a step can have no gradient, and Adam would then take a full step on the weight decay alone.
    mean = site.fit(model, loss, scans, batch_size=size, weight_decay=settings.weight_decay * bool(len(labelled)))
    learnt = bool(len(labelled) or guessed.item())
    return Update(weights=weights_of(model), scans=(len(labelled) + len(unlabelled)) * learnt, loss=mean)


class Sage(Method[SageSettings, State]):
    """SAGE's rounds: train on labelled and unlabelled scans at every site, and average by size."""

    settings_type = SageSettings
    state_type = State
    steps = (train_sage,)

    @classmethod
    def loss_terms(cls, settings: SageSettings) -> list[str]:
        return ["sure predictions as the targets of unlabelled scans, for one step at a time"]

    @classmethod
    def _uses_unlabelled(cls, settings: SageSettings) -> bool:
        return True

    def round(self, state: State, t: int) -> None:
        averaged(self.federation, state, train_sage, Model(weights=state.weights), self.federation._everyone)
