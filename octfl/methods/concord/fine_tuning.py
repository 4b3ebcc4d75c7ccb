"""`concord`: the label check, and then federated training of a network on its corrected labels."""

from typing import Annotated

import numpy as np
import torch

from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.step import SummedStep
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, Training, averaged, trained
from octfl.methods.common import closed_form_head
from octfl.methods.common.averaging import Update
from octfl.methods.common.head_first import fit_first_head
from octfl.methods.label_check.method import CheckedState, LabelCheck
from octfl.methods.label_check.settings import ConcordSettings, FineTuningSettings
from octfl.methods.label_check.slices import SLICE_WEIGHTING, class_sizes, training_targets
from octfl.methods.ridge.messages import ByClass, rows_by_class
from octfl.models.backbones import Classifier
from octfl.models.heads import HEAD
from octfl.models.volume_rule import VolumeRule
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, log_prior

_SCANS_OF_AN_UNREPORTED_CLASS = 5


class ClassCounts(Record):
    """The number of labels in force in each class."""

    counts: Annotated[ByClass, Shape(1)]


@SummedStep
def count_labels(site: Site[FineTuningSettings], request: Empty) -> ClassCounts:
    """Count the labels in force. The gate withholds the small classes."""
    sizes = class_sizes(site, *training_targets(site))
    scans = site.labels.allowed_now.sum(axis=0).tolist()
    return ClassCounts(
        counts={c: Aggregate(count=n, values=np.array([float(sizes[c])])) for c, n in enumerate(scans) if n}
    )


@SummedStep
def train(site: Site[FineTuningSettings], request: Training) -> Update:
    """Train on the labels in force, with the slices of cases weighted."""
    targets, weights = training_targets(site)
    offset = site.compute.tensor(log_prior(class_sizes(site, targets, weights)) * request.logit_adjust)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        return batch.take(weights) * cross_entropy(model(batch.images) + offset, batch.take(targets))

    update = trained(site, site.model(request.weights), loss, scans=np.flatnonzero(site.labels.allowed_now.any(axis=1)))
    return update.model_copy(update={"scans": update.scans + int(site.labels.coarse.sum())})


class ConcordState(CheckedState):
    """Concord's state. The model's biases include `prior`, (C,), which is left out while the sites train."""

    prior: np.ndarray | None = None

    def add_prior(self) -> None:
        """Add the prior to the head's biases."""
        if self.prior is not None:
            self.weights = self.weights | {HEAD + "bias": self.weights[HEAD + "bias"] + self.prior}

    def remove_prior(self) -> None:
        """Subtract the prior from the head's biases."""
        if self.prior is not None:
            self.weights = self.weights | {HEAD + "bias": self.weights[HEAD + "bias"] - self.prior}


class Concord(LabelCheck):
    """Concord: the label check, a head in closed form, then FedAvg with logit adjustment on the soft targets."""

    settings: FineTuningSettings
    settings_type = FineTuningSettings
    state_type = ConcordState
    steps = (*LabelCheck.steps, *closed_form_head.STEPS, count_labels, train)
    trains = True

    @classmethod
    def loss_terms(cls, settings: ConcordSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT, SLICE_WEIGHTING]

    def _prior(self) -> np.ndarray:
        """`prior_weight` times the log of the classes' shares at all sites."""
        counts = rows_by_class(self.federation.sum(count_labels, Empty()).total.counts)[:, 0]
        log_shares = log_prior(np.maximum(counts, _SCANS_OF_AN_UNREPORTED_CLASS))
        return (self.settings.prior_weight * log_shares).astype(np.float32)

    def start(self) -> ConcordState:
        model = self.federation.starting_model()
        checked = self.check_and_correct()
        prior = self._prior() if self.settings.prior_weight else None
        state = ConcordState(weights=model.weights, judgements=checked.judgements, notes=checked.notes, prior=prior)
        if checked.rule:  # this model's logits assume the prior, and not the check's class shares
            log_shares = np.zeros(len(checked.rule.offsets)) if prior is None else prior
            state.rule = VolumeRule.of(checked.rule.healthy, log_shares, np.array(checked.rule.calibration))
        if model.kept_head:
            return state
        if self.settings.closed_form_head:
            fit_first_head(self.federation, state)
        state.add_prior()
        return state

    def round(self, state: ConcordState, t: int) -> None:  # type: ignore[override]
        state.remove_prior()
        averaged(self.federation, state, train, Training(weights=state.weights, logit_adjust=True))
        state.add_prior()
