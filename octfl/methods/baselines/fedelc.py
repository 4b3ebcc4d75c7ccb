"""FedELC (Jiang et al., CIKM 2024): noisy sites learn their labels along with the model."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.special import softmax

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import State
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, trained
from octfl.methods.baselines.fednoro import DistillationRequest, SplitByLoss, measure_losses, train_adjusted
from octfl.methods.common.averaging import Update
from octfl.methods.common.vectors import one_hot
from octfl.methods.settings import FedElcSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import distillation, entropy

_SCALE = 10


class LearntLabels(Record):
    """The logits of the learnt labels, (N, C)."""

    logits: np.ndarray


def learning_loss(
    logits: torch.Tensor, label_logits: torch.Tensor, given: torch.Tensor, settings: FedElcSettings
) -> torch.Tensor:
    """FedELC's loss; `given` is one-hot. Its divergence runs from the prediction, with gradient, to the label."""
    apart = distillation(label_logits, logits, 1) + settings.sharpness_weight * entropy(logits)
    return apart / logits.shape[1] - settings.given_weight * (given * label_logits.log_softmax(dim=1)).sum(dim=1)


def label_step(logits: np.ndarray, predicted: np.ndarray, given: np.ndarray, settings: FedElcSettings) -> np.ndarray:
    """One step of the labels' logits down the gradient of `learning_loss`."""
    soft = softmax(logits, axis=1)
    return logits - settings.label_rate * ((soft - predicted) / soft.shape[1] + settings.given_weight * (soft - given))


def merged(logits: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Merge the labels' logits with the trained model's predictions, in equal parts."""
    return _SCALE * (softmax(logits, axis=1) + predicted) / 2


def _propose(site: Site[FedElcSettings]) -> np.ndarray:
    """Propose the labels learnt so far, and return their logits."""
    given, learnt = site.labels.given, site.recall("learnt", LearntLabels)
    logits = _SCALE * one_hot(given, site.classes)
    if learnt:
        logits = np.where((site.labels.decided | (given == NO_LABEL))[:, None], logits, learnt.logits)
        targets = softmax(logits, axis=1).astype(np.float32)
        labels = np.where(given == NO_LABEL, NO_LABEL, targets.argmax(axis=1))
        reason = "Its label, learnt along with the model, has moved to another class."
        site.labels.propose(Proposal(labels, reason, {"confidence": logits.max(axis=1) / _SCALE}, targets=targets))
    return logits


@Step
def train_with_labels(site: Site[FedElcSettings], request: Model) -> Update:
    """Train a noisy site on the targets in force, then move its learnt labels for the next round."""
    logits, model, settings = _propose(site), site.model(request.weights), site.settings
    targets, given, steps = site.labels.targets(), one_hot(site.labels.given, site.classes), []
    in_force = np.where(targets.max(axis=1, keepdims=True) == 1, _SCALE * targets, np.log(targets + 1e-12))

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        outputs = model(batch.images)
        steps.append((batch.scans, outputs.detach().softmax(dim=1)))
        return learning_loss(outputs, batch.take(in_force), batch.take(given), settings)

    update = trained(site, model, loss)
    for scans, predicted in steps:
        logits[scans] = label_step(logits[scans], predicted.cpu().numpy(), given[scans], settings)
    site.remember("learnt", LearntLabels(logits=merged(logits, softmax(site.score(model)[1], axis=1))))
    return update


@Step
def settle_labels(site: Site[FedElcSettings], request: Empty) -> Empty:
    """Propose the labels that the last round learnt."""
    _propose(site)
    return Empty()


class FedElc(SplitByLoss[FedElcSettings]):
    """FedELC's Stage 2: noisy sites learn soft labels, and clean sites train with logit adjustment."""

    settings_type = FedElcSettings
    steps = (train_adjusted, measure_losses, train_with_labels, settle_labels)
    warm_up = 1 / 6

    @classmethod
    def loss_terms(cls, settings: FedElcSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT, "divergence from the label, in place of cross entropy, and entropy, at noisy sites"]

    def train_judged(self, state: State, t: int) -> Mapping[str, Update]:
        ask = self.federation.ask
        clean = ask(train_adjusted, dict.fromkeys(state.sites("clean"), DistillationRequest(weights=state.weights)))
        return clean | ask(train_with_labels, dict.fromkeys(state.sites("noisy"), Model(weights=state.weights)))

    def close(self, state: State) -> None:
        self.federation.ask(settle_labels, dict.fromkeys(state.sites("noisy"), Empty()))
