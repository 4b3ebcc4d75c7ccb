"""FedNed (Lu et al., AAAI 2024): uncertain models are left out of the average, and taught against."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from scipy.special import entr, softmax

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Judgement, Method, State
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import adopt, averaging_round, label_loss, train, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.schedules import require_rounds, share_of
from octfl.methods.common.trust import override_trusted
from octfl.methods.common.withheld_labels import restore_labels, set_aside
from octfl.methods.settings import FedNedSettings
from octfl.models.heads import head_of
from octfl.models.saved import model_hash
from octfl.models.weights import Weights, weights_of
from octfl.storage.files import usable_cores
from octfl.training.device import OnDevice, use_threads
from octfl.training.loop import outputs
from octfl.training.losses import cross_entropy, distillation

_POOL, _PASSES, _DROPOUT, _TEMPERATURE = 128, 10, 0.3, 2
_UNSURE = "The site is marked as noisy and the model is unsure of this scan, so its label is left out of this round."
_SURE = "The site is marked as noisy, so the scan trains on the model's prediction in this round."


class PairRequest(Model):
    """A request to train. `marked` says whether the site's model has ever been too uncertain."""

    marked: bool


class PairReply(Record):
    """The model trained on the given labels, and at a marked site one trained on predictions."""

    supervised: Update
    pseudo: Update | None = None


@Step
def train_pair(site: Site[FedNedSettings], request: PairRequest) -> PairReply:
    """Train on the given labels. A marked site, whose model is then only a bad teacher, also trains on predictions."""
    model, given = site.model(request.weights), site.labels.given
    if not request.marked:
        return PairReply(supervised=trained(site, model, label_loss(site, adjust=False)))
    probabilities = softmax(site.score(model)[1], axis=1)
    sure = probabilities.max(axis=1) >= site.settings.pseudo_confidence
    labels, reasons = np.where(sure, probabilities.argmax(axis=1), NO_LABEL), [_SURE if s else _UNSURE for s in sure]
    set_aside(site, Proposal(labels, reasons, model=model_hash(request.weights)), probabilities)
    supervised = trained(
        site,
        model,
        lambda model, batch: cross_entropy(model(batch.images), batch.take(given)),
        scans=np.flatnonzero(given != NO_LABEL),
    )
    # Sure predictions favour the commonest class, and a model fitted to them as they are would favour it more.
    if np.count_nonzero(site.class_counts() >= site.min_class_count) < 2 or not site.labels.applies_edits:
        return PairReply(supervised=supervised)
    return PairReply(
        supervised=supervised, pseudo=trained(site, site.model(request.weights), label_loss(site, adjust=True))
    )


def uncertainty(features: np.ndarray, head: Weights, masks: np.ndarray) -> float:
    """The mean entropy of a linear head's predictions, each averaged over the dropout `masks`, (passes, N, D)."""
    predictions = softmax((features * masks) @ head["weight"].T + head["bias"], axis=2).mean(axis=0)
    return float(entr(predictions).sum(axis=1).mean())


def too_uncertain(uncertainties: Mapping[str, float], limit: float, usual: Sequence[float] = ()) -> list[str]:
    """The sites above `limit` times the mean of the `usual` uncertainties, by default their own. The lowest passes."""
    found = list(uncertainties.values())
    return [site for site, u in uncertainties.items() if u > max(limit * fmean(usual or found), min(found))]


def negative_loss(logits: torch.Tensor, teachers: torch.Tensor) -> torch.Tensor:
    """Negative distillation: towards what the teachers, whose logits are (B, teachers, C), find least likely."""
    return torch.stack([distillation(logits / _TEMPERATURE, -t, _TEMPERATURE) for t in teachers.unbind(1)]).mean(dim=0)


class FedNed(Method[FedNedSettings, State]):
    """FedNed's rounds: average the models of low uncertainty, then distil against the rest."""

    settings_type = FedNedSettings
    state_type = State
    steps = (train, train_pair, restore_labels)

    @classmethod
    def loss_terms(cls, settings: FedNedSettings) -> list[str]:
        return ["at a marked site, a second model on the given labels, which the coordinator distils against"]

    @classmethod
    def check(cls, settings: FedNedSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "fedned judges models only after a first round")

    @cached_property
    def _pool(self) -> OnDevice:
        return OnDevice(self.federation.compute.tensor(self.federation.public_images(self.settings.public_data, _POOL)))

    def start(self) -> State:
        self._pool  # noqa: B018  a pool that cannot be read stops the run before any training
        return super().start()

    def _outputs(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        return outputs(self.federation.model(weights), self._pool, self.federation.compute)

    def _judge(self, state: State, candidates: Mapping[str, Update], teachers: Sequence[Update]) -> list[str]:
        """Mark as noisy, for good, the sites whose candidate models are too uncertain, and return them.

        The limit comes from the models trained on given labels: the unmarked sites' and the `teachers`. One trained
        on sure predictions is surer than any of them, and would lower the limit until every site was marked.
        """
        shape = (_PASSES, len(self._pool), self.settings.dimensions()["features"])
        masks = (self.federation.rng("dropout").random(shape) >= _DROPOUT) / np.float32(1 - _DROPOUT)

        def measure(update: Update) -> float:
            return uncertainty(self._outputs(update.weights)[0], head_of(update.weights), masks)

        found, trusted = {site: measure(update) for site, update in candidates.items()}, self.settings.trusted_sites
        usual = [*(u for site, u in found.items() if site not in state.sites("noisy")), *map(measure, teachers)]
        failed = [site for site in too_uncertain(found, self.settings.uncertainty_limit, usual) if site not in trusted]
        for site in found.keys() - set(state.sites("noisy")):
            reason = f"Its model was much less sure than the others' in round {self.federation.round}."
            passed = "Its model was never much less sure than the others'."
            evidence: dict[str, Any] = {"uncertainty": round(found[site], 6)}
            state.judgements[site] = (
                Judgement(verdict="noisy", reason=reason, evidence=evidence)
                if site in failed
                else Judgement(verdict="clean", reason=passed, evidence=evidence)
            )
        state.judgements = override_trusted(dict(sorted(state.judgements.items())), trusted)
        return failed

    def _distil_against(self, state: State, teachers: Sequence[Weights]) -> None:
        """Train the head alone. Ten steps of the backbone on so small a pool tip most scans into one class."""
        tensor, settings = self.federation.compute.tensor, self.settings
        taught = tensor(np.stack([self._outputs(weights)[1] for weights in teachers], axis=1))
        features, model = tensor(self._outputs(state.weights)[0]), self.federation.model(state.weights)
        optimiser = torch.optim.Adam(model.head.parameters(), settings.negative_rate)
        for _ in range(settings.negative_steps):
            optimiser.zero_grad()
            negative_loss(model.head(features), taught).mean().backward()
            optimiser.step()
        state.weights = weights_of(model)

    def round(self, state: State, t: int) -> None:
        federation, marked = self.federation, state.sites("noisy")
        if t < share_of(state.planned, 0.1):
            averaging_round(federation, state, federation.sites, logit_adjust=False)
            return
        requests = {flag: PairRequest(weights=state.weights, marked=flag) for flag in (False, True)}
        replies = federation.ask(train_pair, {site: requests[site in marked] for site in federation.sites})
        offered = {site: reply.pseudo if site in marked else reply.supervised for site, reply in replies.items()}
        candidates = {site: update for site, update in offered.items() if update}
        use_threads(self.settings.threads or usable_cores())
        failed = self._judge(state, candidates, [replies[site].supervised for site in marked if site in replies])
        adopt(federation, state, {site: update for site, update in candidates.items() if site not in failed})
        if teachers := [replies[site].supervised.weights for site in state.sites("noisy") if site in replies]:
            self._distil_against(state, teachers)

    def close(self, state: State) -> None:
        self.federation.ask(restore_labels, dict.fromkeys(state.sites("noisy"), Empty()))
