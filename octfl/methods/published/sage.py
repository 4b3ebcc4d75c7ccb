"""SAGE (Liu et al., CVPR 2025): pseudo-labels for unlabelled scans, softened where local and global models disagree."""

import math
from collections.abc import Callable
from itertools import chain, islice, repeat

import numpy as np
import torch
from torch.nn import functional

from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.federation.step import SummedStep, also_without_labels
from octfl.methods.baselines.fedavg import averaged, label_loss, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.views import strong_view
from octfl.methods.settings import SageSettings
from octfl.models.backbones import Classifier
from octfl.models.weights import weights_of
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy

_HALVING_GAP = 0.05
"""The gap between the two models' confidences that halves λ, so κ = ln 2 / 0.05."""


def pseudo_targets(
    local_probabilities: torch.Tensor, global_probabilities: torch.Tensor, threshold: float
) -> torch.Tensor:
    """Blend the two models' one-hot predictions into targets, (B, C). They are zeros where neither is confident."""
    local_confidence, local_class = local_probabilities.max(dim=1, keepdim=True)
    global_confidence, global_class = global_probabilities.max(dim=1, keepdim=True)
    local_is_confident = local_confidence >= threshold
    global_is_confident = global_confidence >= threshold
    gap = (local_confidence - global_confidence).abs()
    local_weight = local_is_confident * 0.5 ** (gap / _HALVING_GAP)
    classes = torch.arange(local_probabilities.shape[1], device=local_probabilities.device)
    targets = local_weight * (classes == local_class) + (1 - local_weight) * (classes == global_class)
    return targets * (local_is_confident | global_is_confident)


def pseudo_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The KL divergence from the targets to the predictions, averaged over all scans, those without a target too."""
    return functional.kl_div(logits.log_softmax(dim=1), targets, reduction="batchmean")


def cycling_sampler(scans: np.ndarray, rng: np.random.Generator) -> Callable[[int], np.ndarray]:
    """Make a function that draws up to `count` of `scans` without replacement, and reshuffles when they run out."""
    shuffled = chain.from_iterable(map(rng.permutation, repeat(scans)))

    def sample(count: int) -> np.ndarray:
        return np.fromiter(islice(shuffled, min(count, len(scans))), np.int64)

    return sample


@also_without_labels
@SummedStep
def train_sage(site: Site[SageSettings], request: Model) -> Update:
    """Train on labelled and unlabelled scans.

    An epoch passes once over the kind that needs more steps, and cycles through the other kind.
    """
    model = site.model(request.weights)
    labelled = site.labelled()
    unlabelled = site.unlabelled()
    if not len(unlabelled):
        return trained(site, model, label_loss(site, adjust=False))
    settings = site.settings
    compute = site.compute
    labels = site.labels.current
    global_model = site.model(request.weights, "teacher").eval()
    augment_strongly = strong_view(site, "strong")
    ratio = settings.unlabelled_ratio
    mostly_unlabelled = len(unlabelled) > ratio * len(labelled)
    sample_other_kind = cycling_sampler(labelled if mostly_unlabelled else unlabelled, site.rng("deal"))
    pseudo_label_count = compute.tensor(np.zeros(1, np.float32))

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        if mostly_unlabelled:
            labelled_scans = sample_other_kind(math.ceil(len(batch.scans) / ratio))
            unlabelled_scans = batch.scans
        else:
            labelled_scans = batch.scans
            unlabelled_scans = sample_other_kind(ratio * len(batch.scans))
        count = len(labelled_scans)
        images = compute.images(site.images[np.concatenate([labelled_scans, unlabelled_scans])])
        weak_views = batch.augment(images)
        logits = model(torch.cat([weak_views[:count], augment_strongly(images[count:])]))
        with torch.no_grad():
            local_probabilities = model(weak_views[count:]).softmax(dim=1)
            global_probabilities = global_model(weak_views[count:]).softmax(dim=1)
            targets = pseudo_targets(local_probabilities, global_probabilities, settings.pseudo_confidence)
            pseudo_label_count.add_(targets.sum())
        supervised = cross_entropy(logits[:count], compute.tensor(labels[labelled_scans])).sum() / max(count, 1)
        return supervised + settings.pseudo_weight * pseudo_loss(logits[count:], targets)

    # Without labels a step can have no gradient, and Adam would then take a full step on the weight decay alone.
    weight_decay = settings.weight_decay if len(labelled) else 0
    if mostly_unlabelled:
        mean_loss = site.fit(model, loss, unlabelled, batch_size=ratio * settings.batch_size, weight_decay=weight_decay)
    else:
        mean_loss = site.fit(model, loss, labelled, weight_decay=weight_decay)
    had_targets = len(labelled) > 0 or pseudo_label_count.item() > 0
    scans = len(labelled) + len(unlabelled) if had_targets else 0
    return Update(weights=weights_of(model), scans=scans, loss=mean_loss)


class Sage(HeadFirst[SageSettings, State]):
    """SAGE's rounds: train on labelled and unlabelled scans at every site, and average by size."""

    settings_type = SageSettings
    state_type = State
    steps = (*HeadFirst.steps, train_sage)

    @classmethod
    def loss_terms(cls, settings: SageSettings) -> list[str]:
        return ["confident predictions as pseudo-labels for unlabelled scans, for one step at a time"]

    @classmethod
    def uses_unlabelled(cls, settings: SageSettings) -> bool:
        return True

    @classmethod
    def requires_labels(cls) -> bool:
        return False

    def round(self, state: State, t: int) -> None:
        averaged(self.federation, state, train_sage, Model(weights=state.weights), self.federation.roster.all_sites)
