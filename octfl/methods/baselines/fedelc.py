"""FedELC (Jiang et al., CIKM 2024): noisy sites learn soft labels along with the model."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.special import softmax

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, trained
from octfl.methods.baselines.fednoro import DistillationRequest, SplitByLoss, measure_losses, train_adjusted
from octfl.methods.common.averaging import Update
from octfl.methods.common.judging import Judging
from octfl.methods.common.vectors import one_hot
from octfl.methods.settings import FedElcSettings
from octfl.models.backbones import Classifier
from octfl.training.loop import Batch
from octfl.training.losses import distillation, entropy

_LOGIT_SCALE = 10  # a label's logits start as its one-hot vector times this
_LEARNT_LABELS_KEY = "learnt"


class LearntLabels(Record):
    """The logits of the learnt labels, (N, C)."""

    logits: np.ndarray


def label_learning_loss(
    logits: torch.Tensor, label_logits: torch.Tensor, given: torch.Tensor, settings: FedElcSettings
) -> torch.Tensor:
    """FedELC's loss: KL(prediction ‖ learnt label), entropy, and compatibility with the one-hot `given` label."""
    classes = logits.shape[1]
    divergence = distillation(label_logits, logits, 1)
    prediction_loss = (divergence + settings.sharpness_weight * entropy(logits)) / classes
    compatibility = (given * label_logits.log_softmax(dim=1)).sum(dim=1)
    return prediction_loss - settings.given_weight * compatibility


def label_gradient_step(
    label_logits: np.ndarray, probabilities: np.ndarray, given: np.ndarray, settings: FedElcSettings
) -> np.ndarray:
    """Move the labels' logits one step down the gradient of `label_learning_loss`."""
    soft_labels = softmax(label_logits, axis=1)
    classes = soft_labels.shape[1]
    gradient = (soft_labels - probabilities) / classes + settings.given_weight * (soft_labels - given)
    return label_logits - settings.label_rate * gradient


def merge_with_predictions(label_logits: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Average the learnt labels with the trained model's probabilities, and return the result as logits."""
    return _LOGIT_SCALE * (softmax(label_logits, axis=1) + probabilities) / 2


def _propose_learnt_labels(site: Site[FedElcSettings]) -> np.ndarray:
    """Propose the labels learnt so far, and return their logits."""
    given = site.labels.given
    given_logits = _LOGIT_SCALE * one_hot(given, site.classes)
    learnt = site.recall(_LEARNT_LABELS_KEY, LearntLabels)
    if learnt is None:
        return given_logits
    is_fixed = site.labels.decided | (given == NO_LABEL)
    label_logits = np.where(is_fixed[:, None], given_logits, learnt.logits)
    targets = softmax(label_logits, axis=1).astype(np.float32)
    labels = np.where(given == NO_LABEL, NO_LABEL, targets.argmax(axis=1))
    reason = "Its label, learnt along with the model, has moved to another class."
    scores = {"confidence": label_logits.max(axis=1) / _LOGIT_SCALE}
    site.labels.propose(Proposal(labels, reason, scores, targets=targets))
    return label_logits


@Step
def train_with_labels(site: Site[FedElcSettings], request: Model) -> Update:
    """Train a noisy site on the targets in force, then update its learnt labels for the next round."""
    label_logits = _propose_learnt_labels(site)
    model = site.model(request.weights)
    given = one_hot(site.labels.given, site.classes)
    targets = site.labels.targets()
    is_hard = targets.max(axis=1, keepdims=True) == 1
    target_logits = np.where(is_hard, _LOGIT_SCALE * targets, np.log(targets + 1e-12))
    batch_predictions = []

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        logits = model(batch.images)
        batch_predictions.append((batch.scans, logits.detach().softmax(dim=1)))
        return label_learning_loss(logits, batch.take(target_logits), batch.take(given), site.settings)

    update = trained(site, model, loss)
    for scans, probabilities in batch_predictions:
        label_logits[scans] = label_gradient_step(
            label_logits[scans], probabilities.cpu().numpy(), given[scans], site.settings
        )
    _, final_logits = site.score(model)
    merged = merge_with_predictions(label_logits, softmax(final_logits, axis=1))
    site.remember(_LEARNT_LABELS_KEY, LearntLabels(logits=merged))
    return update


@Step
def settle_labels(site: Site[FedElcSettings], request: Empty) -> Empty:
    """Propose the labels that the last round learnt."""
    _propose_learnt_labels(site)
    return Empty()


class FedElc(SplitByLoss[FedElcSettings]):
    """FedELC's Stage 2: noisy sites learn soft labels, and clean sites train with logit adjustment."""

    settings_type = FedElcSettings
    steps = (*Judging.steps, train_adjusted, measure_losses, train_with_labels, settle_labels)
    warm_up_share = 1 / 6

    @classmethod
    def loss_terms(cls, settings: FedElcSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT, "divergence from the label, in place of cross entropy, and entropy, at noisy sites"]

    def train_stage_two(self, state: State, t: int) -> Mapping[str, Update]:
        not_noisy = [site for site in self.federation.sites if site not in state.sites("noisy")]
        clean_requests = dict.fromkeys(not_noisy, DistillationRequest(weights=state.weights))
        noisy_requests = dict.fromkeys(state.sites("noisy"), Model(weights=state.weights))
        from_clean = self.federation.ask(train_adjusted, clean_requests)
        from_noisy = self.federation.ask(train_with_labels, noisy_requests)
        return from_clean | from_noisy

    def close(self, state: State) -> None:
        self.federation.ask(settle_labels, dict.fromkeys(state.sites("noisy"), Empty()))
