"""The label check as a job of its own, and Concord, which then trains on the check's soft targets."""

from typing import Annotated, Any, ClassVar

import numpy as np
import torch

from octfl.common.progress import log
from octfl.federation.client.site import Site
from octfl.federation.client.whole_cases import Pooling, keep_volume_rule
from octfl.federation.method import Method, State
from octfl.federation.privacy.gate import Aggregate, Shape
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, Training, averaged, trained
from octfl.methods.common.averaging import Update
from octfl.methods.label_check.edits import Correction, correct_labels
from octfl.methods.label_check.pooling import Pool, by_class
from octfl.methods.label_check.server import FEATURES, STEPS, require_two_sites, run_check
from octfl.methods.label_check.settings import ConcordSettings, FineTuningSettings, LabelCheckSettings
from octfl.methods.label_check.slices import WEIGHING, class_sizes, training_targets
from octfl.methods.ridge import closed_form_head
from octfl.models.backbones import Classifier
from octfl.models.heads import HEAD, with_head
from octfl.models.saved import model_hash
from octfl.models.volume_rule import VolumeRule
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, log_prior

_LEAST_DECAY = 0.1
_UNREPORTED = 5  # scans, for a class too small for any site to report


class CheckedState(State):
    """The state after the check, with the rule by which the model answers for a whole volume."""

    rule: VolumeRule | None = None

    def _volume_rule(self) -> VolumeRule | None:
        return self.rule


class LabelCheck(Method[ConcordSettings, State]):
    """The label check as a method: it runs in `start`, and no round follows."""

    settings_type: type[ConcordSettings] = LabelCheckSettings
    state_type = CheckedState
    steps: ClassVar[tuple[Step[Any, Any], ...]] = (*STEPS, correct_labels, keep_volume_rule)
    trains = False

    @classmethod
    def check(cls, settings: ConcordSettings, sites: list[str]) -> None:
        require_two_sites(sites)

    @classmethod
    def _required_features(cls, settings: ConcordSettings) -> set[str]:
        return FEATURES

    def _takes_cases(self) -> bool:
        return True

    def _send_rule(self, state: CheckedState) -> None:
        """Have the sites that hold cases score the model as it will be used."""
        self.federation.ask(keep_volume_rule, dict.fromkeys(self.federation._with_cases, Pooling(rule=state.rule)))

    def _check_and_correct(self) -> tuple[CheckedState, Pool]:
        """Judge the sites, and have them correct their labels. Returns a state without weights, and the pool."""
        result = run_check(self.federation, self.settings)
        trunk = model_hash(result.pool.trunk.weights)
        corrections = {
            site: Correction(
                trunk=trunk,
                allowed=result.allowed[site],
                noisy=judgement.verdict == "noisy",
                doubted=judgement.verdict == "undetermined" and judgement.evidence.get("table_needed", False),
                soft=self.trains,
            )
            for site, judgement in result.judgements.items()
            if site in result.allowed
        }
        applied = self.federation.ask(correct_labels, corrections)
        for site, judgement in result.judgements.items():
            if judgement.verdict == "noisy" and site not in applied:
                judgement.verdict = "undetermined"
                judgement.reason = "Its labels look noisy, but it missed the step that corrects them. Start a new run."
        return CheckedState(judgements=result.judgements, notes=result.notes, rule=result.rule), result.pool

    def start(self) -> State:
        return self._check_and_correct()[0]


class ClassCounts(Record):
    """The number of labels in force in each class."""

    counts: Annotated[dict[int, Aggregate], Shape(1)]


@Step
def count_labels(site: Site[FineTuningSettings], request: Empty) -> ClassCounts:
    """Count the labels in force. The gate withholds the small classes."""
    counts, sizes = enumerate(site.class_counts().tolist()), class_sizes(site, *training_targets(site))
    return ClassCounts(counts={c: Aggregate(count=n, values=np.array([float(sizes[c])])) for c, n in counts if n})


@Step
def train(site: Site[FineTuningSettings], request: Training) -> Update:
    """Train on the labels in force, at this round's learning rate."""
    rate = site.settings.learning_rate * max(site.settings.rate_decay ** (site.round - 1), _LEAST_DECAY)
    targets, weights = training_targets(site)
    offset = site.compute.tensor(log_prior(class_sizes(site, targets, weights)) * request.logit_adjust)

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        return batch.take(weights) * cross_entropy(model(batch.images) + offset, batch.take(targets))

    return trained(site, site.model(request.weights), loss, learning_rate=rate)


class ConcordState(CheckedState):
    """Concord's state. The model's biases include `prior`, (C,), which is left out while the sites train."""

    prior: np.ndarray | None = None

    def add_prior(self, sign: int) -> None:
        """Add the prior to the head's biases, or with a `sign` of -1 take it off."""
        if self.prior is not None:
            self.weights = self.weights | {HEAD + "bias": self.weights[HEAD + "bias"] + sign * self.prior}


class Concord(LabelCheck):
    """Concord: the label check, a head in closed form, then FedAvg with logit adjustment on the soft targets."""

    settings: FineTuningSettings
    settings_type = FineTuningSettings
    state_type = ConcordState
    steps = (*LabelCheck.steps, *closed_form_head.STEPS, count_labels, train)
    trains = True

    @classmethod
    def loss_terms(cls, settings: ConcordSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT, WEIGHING]

    def _prior(self) -> np.ndarray:
        """`prior_weight` times the log of the classes' shares at all sites."""
        counts = by_class(self.federation.sum(count_labels, Empty()).total.counts)[:, 0]
        return (self.settings.prior_weight * log_prior(np.maximum(counts, _UNREPORTED))).astype(np.float32)

    def start(self) -> ConcordState:
        model = self.federation.starting_model()
        checked = self._check_and_correct()[0]
        prior = self._prior() if self.settings.prior_weight else None
        state = ConcordState(weights=model.weights, judgements=checked.judgements, notes=checked.notes, prior=prior)
        if rule := checked.rule:  # this model's logits assume the prior, and not the check's class shares
            log_shares = np.zeros(len(rule.offsets)) if prior is None else prior
            state.rule = VolumeRule.of(rule.healthy, log_shares, np.array(rule.calibration))
        self._send_rule(state)
        if model.kept_head:
            return state
        if self.settings.closed_form_head:
            log.info("Fitting the head to the features of %s", self.settings.backbone)
            if head := closed_form_head.fit_head(self.federation, state.weights):
                state.weights = with_head(state.weights, head)
            else:
                state.note(
                    "Training began with a random head, since the sites reported fewer than two classes to fit one "
                    "to. A class needs 'min_class_count' patients at a site that sends 'head_statistics'."
                )
        state.add_prior(1)
        return state

    def round(self, state: ConcordState, t: int) -> None:  # type: ignore[override]
        state.add_prior(-1)
        request = Training(weights=state.weights, logit_adjust=True)
        averaged(self.federation, state, train, request)
        state.add_prior(1)
