"""TABASCO's rounds: a warm-up, then sample selection and semi-supervised training in the style of MixMatch."""

from typing import Annotated

import numpy as np
import torch
from scipy.special import softmax

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import PerSite
from octfl.federation.step import SummedStep
from octfl.methods.baselines.fedavg import averaged, averaging_round, train, trained
from octfl.methods.common.averaging import Update
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.schedules import require_rounds, share_of_rounds
from octfl.methods.common.views import strong_view
from octfl.methods.common.withheld_labels import propose_for_round, restore_labels
from octfl.methods.published.tabasco.selection import MIN_SCANS_IN_CLASS, select
from octfl.methods.settings import TabascoSettings
from octfl.models.backbones import Classifier
from octfl.models.saved import model_hash
from octfl.training.loop import Batch
from octfl.training.losses import cross_entropy, mixer, sharpen

_TEMPERATURE = 0.5
_WARM_UP_SHARE = 0.1
_RAMP_SHARE = 0.16
_REASONS = {
    "wjsd": "Within its class, it is among the scans whose prediction is furthest from the label.",
    "acd_near": "Within its class, it is among the scans furthest from the centroid.",
    "acd_far": "Within its class, it is among the scans nearest a centroid that belongs to another class.",
    "kept": "Its class is too small or too uniform to be judged.",
}


class SelectionRequest(Model):
    """A request to select and train. The unlabelled loss ramps up over `ramp_rounds` rounds after the warm-up."""

    rounds_since_warm_up: int
    ramp_rounds: float


class SelectionReply(Record):
    """A trained model, and how many labels were withheld."""

    update: Update
    withheld: Annotated[int, PerSite]


def semi_supervised_loss(
    logits: torch.Tensor, targets: torch.Tensor, labelled_rows: int, unlabelled_weight: float, prior: torch.Tensor
) -> torch.Tensor:
    """The batch's loss: cross entropy on the first `labelled_rows`, squared error on the rest, and KL from `prior`."""
    probabilities = logits.softmax(dim=1)
    has_unlabelled = labelled_rows < len(logits)
    unlabelled_loss = (probabilities - targets)[labelled_rows:].square().mean() if has_unlabelled else 0
    balance_loss = (prior.xlogy(prior) - prior * (probabilities.mean(dim=0) + 1e-12).log()).sum()
    labelled_loss = cross_entropy(logits[:labelled_rows], targets[:labelled_rows]).mean()
    return labelled_loss + unlabelled_weight * unlabelled_loss + balance_loss


def refine_labels(labels: torch.Tensor, clean_probability: torch.Tensor, probabilities: torch.Tensor) -> torch.Tensor:
    """Blend each one-hot label with the prediction, by the label's probability of being clean, and sharpen."""
    weight = clean_probability[:, None]
    return sharpen(weight * labels + (1 - weight) * probabilities, _TEMPERATURE)


def _mean_over_views(model: Classifier, views: torch.Tensor) -> torch.Tensor:
    """The model's probabilities, (B, C), averaged over two views of each scan, one after the other."""
    with torch.no_grad():
        return model(views).softmax(dim=1).unflatten(0, (2, -1)).mean(dim=0)


def _withhold_noisy_labels(site: Site[TabascoSettings], peer: Classifier, peer_hash: str) -> np.ndarray:
    """Propose this round's selection. Returns the clean probability, (N,), of each label that is then in force."""
    given = site.labels.given
    features, logits = site.score(peer)
    probabilities = softmax(logits.astype(np.float64), axis=1)
    selection = select(features.astype(np.float64), probabilities, given)
    is_clean = selection.clean_probability > 0.5
    scores = {"wjsd": selection.wjsd, "acd": selection.acd, "belief": selection.clean_probability}
    reasons = [_REASONS[selection.rules.get(label, "kept")] for label in given.tolist()]
    propose_for_round(site, Proposal(np.where(is_clean, given, NO_LABEL), reasons, scores, peer_hash), probabilities)
    # A label that stays in force against the selection, by the site's policy or a person's decision, counts in full.
    return np.where(~is_clean | site.labels.decided | site.trusted, 1, selection.clean_probability)


def _uniform_prior(site: Site[TabascoSettings]) -> np.ndarray:
    """A uniform distribution, (C,), over the classes large enough to judge, or zeros if there are not two."""
    given = site.labels.given
    is_large = np.bincount(given[given != NO_LABEL], minlength=site.classes) >= MIN_SCANS_IN_CLASS
    return is_large / is_large.sum() if is_large.sum() >= 2 else np.zeros(site.classes)


@SummedStep
def train_selected(site: Site[TabascoSettings], request: SelectionRequest) -> SelectionReply:
    """Select with the model received, which then serves as the peer network. Withheld scans train as unlabelled."""
    settings = site.settings
    compute = site.compute
    rng = site.rng("mix")
    peer = site.model(request.weights, "peer")
    clean_probability = _withhold_noisy_labels(site, peer, model_hash(request.weights))
    labels = site.labels.targets()
    is_unlabelled = (site.labels.current == NO_LABEL) & ~site.labels.excluded
    unlabelled = rng.permutation(np.flatnonzero(is_unlabelled))
    prior = compute.tensor(_uniform_prior(site))
    augment_strongly = strong_view(site, "view")
    drawn = 0

    def loss(model: Classifier, batch: Batch) -> torch.Tensor:
        nonlocal drawn
        images = torch.cat([batch.images, augment_strongly(batch.plain)])
        refined = refine_labels(batch.take(labels), batch.take(clean_probability), _mean_over_views(model, images))
        targets = refined.repeat(2, 1)
        labelled_rows = len(images)
        count = min(len(batch.scans), len(unlabelled))
        if count:
            scans = unlabelled.take(range(drawn, drawn + count), mode="wrap")
            drawn += count
            plain = compute.images(site.images[scans])
            views = torch.cat([batch.augment(plain), augment_strongly(plain)])
            guesses = sharpen((_mean_over_views(model, views) + _mean_over_views(peer, views)) / 2, _TEMPERATURE)
            images = torch.cat([images, views])
            targets = torch.cat([targets, guesses, guesses])
        share = rng.beta(settings.mix_alpha, settings.mix_alpha) if settings.mix_alpha else 1
        mix = mixer(max(share, 1 - share), compute.tensor(rng.permutation(len(images))))
        ramp = min(1, (request.rounds_since_warm_up + batch.progress) / request.ramp_rounds)
        unlabelled_weight = settings.unlabelled_weight * site.classes * ramp
        return semi_supervised_loss(model(mix(images)), mix(targets), labelled_rows, unlabelled_weight, prior)

    update = trained(site, site.model(request.weights), loss)
    is_withheld = is_unlabelled & (site.labels.given != NO_LABEL)
    return SelectionReply(update=update, withheld=int(is_withheld.sum()))


class Tabasco(HeadFirst[TabascoSettings, State]):
    """TABASCO's rounds: a warm-up by FedAvg, then selection and semi-supervised training."""

    settings_type = TabascoSettings
    state_type = State
    steps = (*HeadFirst.steps, train, train_selected, restore_labels)

    @classmethod
    def loss_terms(cls, settings: TabascoSettings) -> list[str]:
        return ["labels blended with predictions", "guesses for scans without a label", "mixup", "class balance"]

    @classmethod
    def check(cls, settings: TabascoSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 3, "tabasco warms up for two rounds before it selects")

    def round(self, state: State, t: int) -> None:
        federation = self.federation
        warm_up_rounds = share_of_rounds(state.planned, _WARM_UP_SHARE, minimum=2)
        if t < warm_up_rounds:
            averaging_round(federation, state, federation.sites, logit_adjust=False)
            return
        request = SelectionRequest(
            weights=state.weights,
            rounds_since_warm_up=t - warm_up_rounds,
            ramp_rounds=max(1, _RAMP_SHARE * state.planned),
        )
        replies = averaged(federation, state, train_selected, request)
        federation.measures["withheld"] = {site: reply.withheld for site, reply in replies.items()}

    def close(self, state: State) -> None:
        self.federation.ask_all(restore_labels, Empty())
