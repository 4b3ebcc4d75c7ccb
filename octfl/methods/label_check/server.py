"""The coordinator's half of the label check: class means and one confusion table per site, from several starts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from octfl.errors import InputError, RunError
from octfl.federation.evaluation import Model
from octfl.federation.method import Judgement
from octfl.federation.server.exchange import Federation
from octfl.federation.step import Step
from octfl.methods.label_check.accounts import scaled
from octfl.methods.label_check.client import (
    Account,
    Accounts,
    Opening,
    Pool,
    Pools,
    Sums,
    Whitening,
    embed_scans,
    explain_labels,
    reweigh_scans,
    whiten_scans,
)
from octfl.methods.label_check.naming import renamings
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.label_check.verdicts import Explanation, judge
from octfl.methods.label_check.whitening import whitening
from octfl.models.saved import model_hash
from octfl.progress import log
from octfl.training.embedding import EMBEDDER, WIDTH

STEPS = (embed_scans, whiten_scans, explain_labels, reweigh_scans)
_ITERATIONS = 8
_ANCHORED_UNTIL = 3
_RENAME_AFTER = (3, 5)
_FULL_WEIGHT_UP_TO = 400
_DOUBTED = 0.05


@dataclass(frozen=True)
class CheckResult:
    """A verdict on every site, the start that gave it, and the hash of the embedder."""

    judgements: dict[str, Judgement]
    start: int
    embedder: str


@dataclass
class _Start:
    """One line of the search: each site's latest sums and weight, and the renaming to apply to them.

    `believed` says whose labels are for now held to be right, or held to be wrong, whatever the evidence.
    """

    sums: dict[str, Sums]
    weights: dict[str, float]
    renaming: np.ndarray
    believed: dict[str, bool]

    def pools(self) -> dict[str, Pool]:
        total = np.zeros((len(self.renaming), WIDTH + 3))
        for site, sums in self.sums.items():
            for c, aggregate in sums.by_class.items():
                total[c] += scaled(aggregate.values, self.weights[site])
        total, renaming = total[self.renaming], self.renaming.tolist()
        return {
            site: Pool(sums=total, weight=self.weights[site], renaming=renaming, believed=self.believed.get(site))
            for site in self.sums
        }


def require_two_sites(sites: list[str]) -> None:
    """The check compares sites with each other."""
    if len(sites) < 2:
        raise InputError("The label check compares sites, and the run has only one. Add a site, or use fedavg.")


def _first_starts(
    openings: Mapping[str, Opening], caps: Mapping[str, float], trusted: list[str], classes: int
) -> list[_Start]:
    """Start from all sites alike, and from anchors: the sites whose classes lie furthest apart, or trusted ones."""
    ranked = sorted(openings, key=lambda site: -openings[site].separation)
    choices = (ranked[:1], ranked[1:2], ranked[2:3], ranked[:2], ranked[:3], trusted)
    anchors = dict.fromkeys(frozenset([*sites, *trusted]) for sites in choices if sites)
    sums = {site: opening.sums for site, opening in openings.items()}
    starts = [_Start(sums, dict(caps), np.arange(classes), dict.fromkeys(trusted, True))]
    for sites in anchors:
        weights = {site: caps[site] * (1 if site in sites else _DOUBTED) for site in sums}
        starts.append(_Start(sums, weights, np.arange(classes), {site: site in sites for site in sums}))
    return starts


def _ask(federation: Federation, step: Step[Pools, Accounts], starts: list[_Start]) -> list[dict[str, Account]]:
    """Each start's accounts, by site."""
    pools = [start.pools() for start in starts]
    replies = federation.ask(step, {site: Pools(pools=[by_site[site] for by_site in pools]) for site in pools[0]})
    for site in [site for site, reply in replies.items() if len(reply.accounts) != len(starts)]:
        federation.reject(site)
        del replies[site]
    return [{site: reply.accounts[k] for site, reply in replies.items()} for k in range(len(starts))]


def run_check(federation: Federation, settings: CheckSettings) -> CheckResult:
    """Judge every site's labels. The sites keep their posteriors in `scratch` for the rest of the round."""
    if settings.check_weights == "none":
        raise InputError("The label check needs pretrained features. Set 'check_weights' to imagenet or a file.")
    remedy = "Set 'check_weights' to a local file of ResNet-18 weights; oct-fedsir can also use 'identify: spectral'."
    embedder = federation.load_weights(EMBEDDER, settings.check_weights, remedy)
    classes = len(federation.classes)
    log.info("Label check: embedding the scans")
    replies = federation.ask_all(embed_scans, Model(weights=embedder))
    spreads = [reply.spread for reply in replies.values() if reply.spread]
    if not spreads:
        raise RunError("No site has enough scans of any class for the label check. Add scans, or use fedavg.")
    log.info("Label check: weighing each site's labels against the others' scans")
    centre, matrix = whitening(spreads, classes)
    openings = federation.ask_all(whiten_scans, Whitening(centre=centre, matrix=matrix))
    largest = max(_FULL_WEIGHT_UP_TO, float(np.median(list(federation.samples.values()))))
    caps = {site: min(1.0, largest / count) for site, count in federation.samples.items()}

    starts = _first_starts(openings, caps, settings.trusted_sites, classes)
    for iteration in range(_ITERATIONS):
        found = _ask(federation, reweigh_scans, starts)
        for start, accounts in zip(starts, found, strict=True):
            start.sums = {site: account.sums or Sums(by_class={}) for site, account in accounts.items()}
            start.weights, start.renaming = caps, np.arange(classes)
            if iteration == _ANCHORED_UNTIL:
                start.believed = dict.fromkeys(settings.trusted_sites, True)
            if iteration in _RENAME_AFTER:
                start.renaming = renamings(classes)[Explanation(accounts, settings).best_renaming()]
    explanations = [Explanation(accounts, settings) for accounts in _ask(federation, explain_labels, starts)]
    best = int(np.argmax([explanation.fit()[0] for explanation in explanations]))
    return CheckResult(judge(explanations[best], federation.sites, federation.classes), best, model_hash(embedder))
