"""FedNed (Lu et al., AAAI 2024): uncertain models are left out of the average, and used for negative distillation."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

import numpy as np
import torch
from scipy.special import entr, softmax

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.method import Judgement, State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import adopt, averaging_round, label_loss, train, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.judging import Judging
from octfl.methods.common.schedules import require_rounds, share_of_rounds
from octfl.methods.common.trust import override_trusted
from octfl.methods.common.withheld_labels import propose_for_round, restore_labels
from octfl.methods.settings import FedNedSettings
from octfl.models.backbones import Classifier
from octfl.models.heads import head_of
from octfl.models.saved import model_hash
from octfl.models.weights import Weights, weights_of
from octfl.storage.files import usable_cores
from octfl.training.device import Images, use_threads
from octfl.training.loop import Batch, outputs
from octfl.training.losses import cross_entropy, distillation

_PUBLIC_IMAGES = 128
_DROPOUT_PASSES = 10
_DROPOUT_RATE = 0.3
_TEMPERATURE = 2
_WITHHELD = "The site is noisy and the prediction for this scan is not confident, so it is not used in this round."
_PSEUDO_LABELLED = "The site is noisy, so the scan trains on the model's prediction in this round."


class PairRequest(Model):
    """A request to train. `is_noisy` says whether the site's model has ever been too uncertain."""

    is_noisy: bool


class PairReply(Record):
    """The model trained on the given labels, and at a noisy site one trained on pseudo-labels."""

    supervised: Update
    pseudo: Update | None = None


@Step
def train_pair(site: Site[FedNedSettings], request: PairRequest) -> PairReply:
    """Train on the given labels. A noisy site, whose model is then a bad teacher, also trains one on pseudo-labels."""
    model = site.model(request.weights)
    if not request.is_noisy:
        return PairReply(supervised=trained(site, model, label_loss(site, adjust=False)))

    _, logits = site.score(model)
    probabilities = softmax(logits, axis=1)
    is_confident = probabilities.max(axis=1) >= site.settings.pseudo_confidence
    pseudo_labels = np.where(is_confident, probabilities.argmax(axis=1), NO_LABEL)
    reasons = [_PSEUDO_LABELLED if confident else _WITHHELD for confident in is_confident]
    propose_for_round(site, Proposal(pseudo_labels, reasons, model=model_hash(request.weights)), probabilities)
    given = site.labels.given

    def given_label_loss(model: Classifier, batch: Batch) -> torch.Tensor:
        return cross_entropy(model(batch.images), batch.take(given))

    supervised = trained(site, model, given_label_loss, scans=np.flatnonzero(given != NO_LABEL))
    usable_classes = np.count_nonzero(site.class_counts() >= site.min_class_count)
    if usable_classes < 2 or not site.labels.applies_edits:
        return PairReply(supervised=supervised)
    # Confident predictions favour the commonest class. Without logit adjustment, training would add to that bias.
    pseudo = trained(site, site.model(request.weights), label_loss(site, adjust=True))
    return PairReply(supervised=supervised, pseudo=pseudo)


def dropout_uncertainty(features: np.ndarray, head: Weights, masks: np.ndarray) -> float:
    """Monte Carlo dropout: the mean entropy of a linear head's predictions, averaged over `masks`, (passes, N, D)."""
    logits = (features * masks) @ head["weight"].T + head["bias"]
    probabilities = softmax(logits, axis=2).mean(axis=0)
    return float(entr(probabilities).sum(axis=1).mean())


def too_uncertain(uncertainties: Mapping[str, float], limit: float, reference: Sequence[float] = ()) -> list[str]:
    """The sites above `limit` times the mean `reference` uncertainty, by default their own mean. The lowest passes."""
    if not uncertainties:
        return []
    values = list(uncertainties.values())
    threshold = max(limit * fmean(reference or values), min(values))
    return [site for site, uncertainty in uncertainties.items() if uncertainty > threshold]


def negative_distillation_loss(logits: torch.Tensor, teacher_logits: torch.Tensor) -> torch.Tensor:
    """Distil towards what the bad teachers find least likely. Their logits have shape (B, teachers, C)."""
    losses = [distillation(logits / _TEMPERATURE, -teacher, _TEMPERATURE) for teacher in teacher_logits.unbind(1)]
    return torch.stack(losses).mean(dim=0)


class FedNed(Judging[FedNedSettings, State]):
    """FedNed's rounds: average the models of low uncertainty, then distil negatively from the rest."""

    settings_type = FedNedSettings
    state_type = State
    steps = (*Judging.steps, train, train_pair, restore_labels)

    @classmethod
    def loss_terms(cls, settings: FedNedSettings) -> list[str]:
        return ["at a noisy site, a second model on the given labels, for the coordinator's negative distillation"]

    @classmethod
    def check(cls, settings: FedNedSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "fedned judges models only after a first round")

    def start(self) -> State:
        _ = self._public_images  # read now, so that a folder that cannot be used stops the run before any training
        return super().start()

    def round(self, state: State, t: int) -> None:
        federation = self.federation
        if t < share_of_rounds(state.planned, 0.1):
            averaging_round(federation, state, federation.sites, logit_adjust=False)
            return
        noisy = state.sites("noisy")
        requests = dict.fromkeys(federation.sites, PairRequest(weights=state.weights, is_noisy=False))
        requests |= dict.fromkeys(noisy, PairRequest(weights=state.weights, is_noisy=True))
        replies = federation.ask(train_pair, requests)
        candidates = {}
        for site, reply in replies.items():
            update = reply.pseudo if site in noisy else reply.supervised
            if update:
                candidates[site] = update
        use_threads(self.settings.threads or usable_cores())
        rejected = self._judge(state, candidates, _bad_teachers(state, replies))
        adopt(federation, state, {site: update for site, update in candidates.items() if site not in rejected})
        teachers = _bad_teachers(state, replies)  # now with the sites that this round has found noisy
        if teachers:
            self._distil_negatively(state, teachers)

    def close(self, state: State) -> None:
        self.federation.ask(restore_labels, dict.fromkeys(state.sites("noisy"), Empty()))

    @cached_property
    def _public_images(self) -> Images:
        return self.federation.public_images(self.settings.public_data, _PUBLIC_IMAGES)

    def _public_features(self, weights: Weights) -> np.ndarray:
        features, _ = outputs(self.federation.model(weights), self._public_images, self.federation.compute)
        return features

    def _public_logits(self, weights: Weights) -> np.ndarray:
        _, logits = outputs(self.federation.model(weights), self._public_images, self.federation.compute)
        return logits

    def _judge(self, state: State, candidates: Mapping[str, Update], teachers: Sequence[Weights]) -> list[str]:
        """Return the sites whose candidate models are too uncertain. The published test judges them noisy for good.

        The threshold comes only from models trained on given labels: the clean sites' and the `teachers`. A model
        trained on pseudo-labels is more certain than those, and would lower the threshold until every site failed.
        """
        shape = (_DROPOUT_PASSES, len(self._public_images), self.settings.dimensions()["features"])
        masks = (self.federation.rng("dropout").random(shape) >= _DROPOUT_RATE) / np.float32(1 - _DROPOUT_RATE)

        def uncertainty_of(weights: Weights) -> float:
            return dropout_uncertainty(self._public_features(weights), head_of(weights), masks)

        uncertainties = {site: uncertainty_of(update.weights) for site, update in candidates.items()}
        clean_so_far = [site for site in candidates if site not in state.sites("noisy")]
        reference = [uncertainties[site] for site in clean_so_far]
        reference += [uncertainty_of(weights) for weights in teachers]
        trusted = self.settings.trusted_sites
        uncertain = too_uncertain(uncertainties, self.settings.uncertainty_limit, reference)
        if not self.settings.judges_as_published:
            return [site for site in uncertain if site in state.sites("noisy")]
        rejected = [site for site in uncertain if site not in trusted]
        for site in clean_so_far:
            evidence = {"uncertainty": round(uncertainties[site], 6)}
            if site in rejected:
                reason = f"Its model was much more uncertain than the others' in round {self.federation.round}."
                state.judgements[site] = Judgement(verdict="noisy", reason=reason, evidence=evidence)
            else:
                reason = "Its model was never much more uncertain than the others'."
                state.judgements[site] = Judgement(verdict="clean", reason=reason, evidence=evidence)
        state.judgements = override_trusted(dict(sorted(state.judgements.items())), trusted)
        return rejected

    def _distil_negatively(self, state: State, teachers: Sequence[Weights]) -> None:
        """Train only the head. Ten steps of the backbone on so few images would tip most scans into one class."""
        compute = self.federation.compute
        teacher_logits = compute.tensor(np.stack([self._public_logits(weights) for weights in teachers], axis=1))
        features = compute.tensor(self._public_features(state.weights))
        model = self.federation.model(state.weights)
        optimiser = torch.optim.Adam(model.head.parameters(), self.settings.negative_rate)
        for _ in range(self.settings.negative_steps):
            optimiser.zero_grad()
            negative_distillation_loss(model.head(features), teacher_logits).mean().backward()
            optimiser.step()
        state.weights = weights_of(model)


def _bad_teachers(state: State, replies: Mapping[str, PairReply]) -> list[Weights]:
    """The models that the noisy sites have trained on their given labels."""
    return [replies[site].supervised.weights for site in state.sites("noisy") if site in replies]
