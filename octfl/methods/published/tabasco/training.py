"""TABASCO's rounds: a warm-up, then selection and semi-supervised training."""

from typing import Annotated

import numpy as np
import torch
from scipy.special import softmax

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.federation.privacy.gate import PerSite
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.baselines.fedavg import averaged, averaging_round, train, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.schedules import require_rounds, share_of
from octfl.methods.common.views import two_views
from octfl.methods.common.withheld_labels import restore_labels, set_aside
from octfl.methods.published.tabasco.selection import FEWEST_IN_CLASS, select
from octfl.methods.settings import TabascoSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, mixer, sharpen

_TEMPERATURE = 0.5
_REASONS = {
    "wjsd": "Within its class, it is among the scans whose prediction is furthest from the label.",
    "acd_near": "Within its class, it is among the scans furthest from the centroid.",
    "acd_far": "Within its class, it is among the scans nearest a centroid that belongs to another class.",
    "kept": "Its class is too small or too uniform to be judged.",
}


class SelectionRequest(Model):
    """A request to select and train. The ramp of the unlabelled loss starts the round at `done` over `length`."""

    done: int
    length: float


class SelectionReply(Record):
    """A trained model, and how many labels were withheld."""

    update: Update
    withheld: Annotated[int, PerSite]


def semi_supervised_loss(
    logits: torch.Tensor, targets: torch.Tensor, labelled: int, weight: float, prior: torch.Tensor
) -> torch.Tensor:
    """The batch's loss over mixed rows, of which the first `labelled` stem from scans with a label."""
    predicted = logits.softmax(dim=1)
    guessed = (predicted - targets)[labelled:].square().mean() if labelled < len(logits) else 0
    balance = (prior.xlogy(prior) - prior * (predicted.mean(dim=0) + 1e-12).log()).sum()
    return cross_entropy(logits[:labelled], targets[:labelled]).mean() + weight * guessed + balance


def refined(labels: torch.Tensor, belief: torch.Tensor, predicted: torch.Tensor) -> torch.Tensor:
    """Refine labels into targets: each one-hot label as far as it is believed, else the prediction, sharpened."""
    return sharpen(belief[:, None] * labels + (1 - belief[:, None]) * predicted, _TEMPERATURE)


def _mean_prediction(model: Classifier, views: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model(views).softmax(dim=1).unflatten(0, (2, -1)).mean(dim=0)


def _withhold(site: Site[TabascoSettings], peer: Classifier, model: str) -> np.ndarray:
    """Propose this round's selection. Returns, (N,), how far each label that is then in force is believed."""
    features, logits = site.score(peer)
    given, predicted = site.labels.given, softmax(logits.astype(np.float64), axis=1)
    found = select(features.astype(np.float64), predicted, given)
    scores = {"wjsd": found.divergence, "acd": found.closeness, "belief": found.belief}
    reasons = [_REASONS[found.rules.get(c, "kept")] for c in given.tolist()]
    set_aside(site, Proposal(np.where(found.belief > 0.5, given, NO_LABEL), reasons, scores, model), predicted)
    return np.where((found.belief <= 0.5) | site.labels.decided | site.trusted, 1, found.belief)


@Step
def train_selected(site: Site[TabascoSettings], request: SelectionRequest) -> SelectionReply:
    """Select with the model received, which then serves as the peer. Unlabelled scans join the withheld ones."""
    peer, settings, compute, rng = site.model(request.weights, "peer"), site.settings, site.compute, site.rng("mix")
    belief = _withhold(site, peer, model_hash(request.weights))
    labels, bare = site.labels.targets(), (site.labels.current == NO_LABEL) & ~site.labels.excluded
    unlabelled, drawn = rng.permutation(np.flatnonzero(bare)), 0
    large = np.bincount(site.labels.given + 1, minlength=site.classes + 1)[1:] >= FEWEST_IN_CLASS
    prior = compute.tensor(large / max(large.sum(), 1) * (large.sum() > 1))

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        nonlocal drawn
        rows = two_views(batch)
        targets = refined(batch.take(labels), batch.take(belief), _mean_prediction(model, rows)).repeat(2, 1)
        if count := min(len(batch.scans), len(unlabelled)):
            scans, drawn = unlabelled.take(range(drawn, drawn + count), mode="wrap"), drawn + count
            others = batch.augment(compute.images(site.images[np.tile(scans, 2)]))
            guess = sharpen((_mean_prediction(model, others) + _mean_prediction(peer, others)) / 2, _TEMPERATURE)
            rows, targets = torch.cat([rows, others]), torch.cat([targets, guess, guess])
        share = rng.beta(settings.mix_alpha, settings.mix_alpha) if settings.mix_alpha else 1
        mix = mixer(max(share, 1 - share), compute.tensor(rng.permutation(len(rows))))
        weight = settings.unlabelled_weight * site.classes * min(1, (request.done + batch.progress) / request.length)
        return semi_supervised_loss(model(mix(rows)), mix(targets), 2 * len(batch.scans), weight, prior)

    update = trained(site, site.model(request.weights), loss)
    return SelectionReply(update=update, withheld=int((bare & (site.labels.given != NO_LABEL)).sum()))


class Tabasco(Method[TabascoSettings, State]):
    """TABASCO's rounds: a warm-up by FedAvg, then selection and semi-supervised training."""

    settings_type = TabascoSettings
    state_type = State
    steps = (train, train_selected, restore_labels)

    @classmethod
    def loss_terms(cls, settings: TabascoSettings) -> list[str]:
        return ["labels blended with predictions", "guesses for scans without a label", "mixup", "class balance"]

    @classmethod
    def check(cls, settings: TabascoSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 3, "tabasco warms up for two rounds before it selects")

    def round(self, state: State, t: int) -> None:
        federation, warm = self.federation, share_of(state.planned, 0.1, least=2)
        if t < warm:
            averaging_round(federation, state, federation.sites, logit_adjust=False)
            return
        request = SelectionRequest(weights=state.weights, done=t - warm, length=max(1, 0.16 * state.planned))
        replies = averaged(federation, state, train_selected, request)
        federation.measures["withheld"] = {site: reply.withheld for site, reply in replies.items()}

    def close(self, state: State) -> None:
        self.federation.ask_all(restore_labels, Empty())
