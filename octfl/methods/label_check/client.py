"""The site's steps in the label check. Features, scores and posteriors stay in `site.scratch`."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np

from octfl.audit.store import NO_LABEL
from octfl.federation.client.gate import Aggregate, CountTable, Shape
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.protocol.records import Record
from octfl.federation.step import Step
from octfl.methods.label_check.accounts import NoisyFit, class_scores, class_sums, clean_fits, noise_rates, noisy_fit
from octfl.methods.label_check.naming import renamings
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.label_check.whitening import Spread, spread_of
from octfl.training.embedding import WIDTH


class Embedding(Record):
    """The spread of a site's features, unless it has too few scans to report."""

    spread: Spread | None


class Whitening(Record):
    """x = (z − centre) @ matrix."""

    centre: np.ndarray
    matrix: np.ndarray


class Sums(Record):
    """The rows of `class_sums`."""

    by_class: Annotated[dict[int, Aggregate], Shape(WIDTH + 3)]


class Opening(Record):
    """The sums by recorded label, and how much further apart their means lie than chance would put them."""

    sums: Sums
    separation: float


class Pool(Record):
    """One start's class sums over all sites, (C, D + 3), and the weight that this site had in them.

    `renaming` is how the coordinator has renamed the classes since this site last reported. `believed`
    settles which account the site is to take up next; if it is None, the evidence does.
    """

    sums: np.ndarray
    weight: float
    renaming: list[int]
    believed: bool | None


class Pools(Record):
    """One pool for each start."""

    pools: list[Pool]


class Account(Record):
    """How one start explains the site's labels.

    Attributes:
        clean: The log-likelihood of the clean account, under each renaming.
        noisy: That of the confusion table, which no renaming changes.
        table: Expected scans by recorded label (rows) and true class (columns).
        wrong: The expected share of wrong labels, including those in rows that the table withholds.
        judged: The number of scans that could be compared with other patients of their class.
        agreement: The share of those that look most like their recorded class.
    """

    clean: Annotated[Aggregate | None, Shape(lambda classes: len(renamings(classes)))] = None
    noisy: float = 0
    table: Annotated[CountTable | None, Shape("classes", "classes")] = None
    wrong: float = 0
    judged: int = 0
    agreement: float = 0
    sums: Sums | None = None

    def rates(self) -> np.ndarray:
        """Shape (R,). The noise rate under each renaming."""
        assert self.table
        return np.append(self.wrong, noise_rates(self.table.rows, renamings(len(self.table.rows)))[1:])

    def flagged(self, settings: CheckSettings) -> np.ndarray:
        """Shape (R,). Whether the labels need the confusion table, under each renaming."""
        assert self.clean
        gain = self.noisy - self.clean.values
        # At a large site the features' own steady mistakes add up to evidence, so it must be strong per scan too.
        material = (self.rates() > settings.min_noise_rate) | (gain > settings.min_evidence_per_scan * self.judged)
        return (gain > settings.min_evidence) & material


class Accounts(Record):
    """One account for each start."""

    accounts: list[Account]


@dataclass
class Checked:
    """A site's labelled scans during the check.

    `one_hot` is zero for the scans that go into no sum. `weights` and `fits` have an item for each start.
    """

    scans: np.ndarray
    x: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    one_hot: np.ndarray
    weights: dict[int, np.ndarray] = field(default_factory=dict)
    fits: dict[int, tuple[np.ndarray, NoisyFit]] = field(default_factory=dict)


def _effective_counts(weights: np.ndarray) -> np.ndarray:
    """Shape (C,). No more than the weights' sum, nor than the number of equal weights that would be as diffuse."""
    mass = weights.sum(axis=0)
    return np.minimum(mass, mass**2 / np.maximum((weights**2).sum(axis=0), 1e-300))


def _pooled_scans(site: Site[CheckSettings]) -> np.ndarray:
    """Shape (N,). The scans that go into sums: always the same ones, and none of a class too small to report.

    Were some scans in one sum and not in another, subtracting the two would give their features away.
    """
    given = site.labels.given
    counts = np.bincount(given[given != NO_LABEL], minlength=site.classes)
    return (given != NO_LABEL) & (counts[given] >= site.min_class_count)


def _reportable(weights: np.ndarray, least: int) -> np.ndarray:
    """Move the weight of classes too small to report to the others, so that it cannot be had as a remainder."""
    while (few := weights.any(axis=0) & (_effective_counts(weights) < least)).any():
        weights = weights * ~few
        weights = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    return weights


def _sums(checked: Checked, weights: np.ndarray) -> Sums:
    if not weights.any():
        return Sums(by_class={})
    totals, counts = class_sums(checked.x, checked.groups, weights), _effective_counts(weights)
    return Sums(by_class={c: Aggregate(count=counts[c], values=totals[c]) for c in range(len(totals)) if counts[c]})


@Step
def embed_scans(site: Site[CheckSettings], request: Model) -> Embedding:
    """Embed the scans with the frozen network, and report their spread."""
    embedded = site.embed(request.weights)
    site.scratch["features"] = embedded.features
    pooled = embedded.features[_pooled_scans(site)]
    if min(len(pooled), len(embedded.shifts)) < max(site.min_class_count, 2):
        return Embedding(spread=None)
    return Embedding(spread=spread_of(replace(embedded, features=pooled)))


@Step
def whiten_scans(site: Site[CheckSettings], request: Whitening) -> Opening:
    """Whiten the features, and report their sums by recorded label."""
    scans = np.flatnonzero(site.labels.given != NO_LABEL)
    scans = scans[np.argsort(site.groups[scans], kind="stable")]
    x = (site.scratch.pop("features")[scans] - request.centre.astype(np.float32)) @ request.matrix.astype(np.float32)
    labels, groups = site.labels.given[scans], np.unique(site.groups[scans], return_inverse=True)[1]
    used = _pooled_scans(site)[scans]
    weights = np.eye(site.classes)[labels] * used[:, None]
    checked = site.scratch["check"] = Checked(scans, x, labels, groups, weights)
    separation = 0.0
    if used.any():
        centred, counts = x[used] - x[used].mean(axis=0), weights.sum(axis=0)
        between = (((weights[used].T @ centred) ** 2).sum(axis=1) / np.maximum(counts, 1)).sum()
        by_chance = (np.count_nonzero(counts) - 1) * (centred**2).sum() / max(used.sum() - 1, 1)
        separation = float(between - by_chance) / used.sum()
    return Opening(sums=_sums(checked, weights), separation=separation)


def _account(site: Site[CheckSettings], start: int, pool: Pool) -> Account:
    """Fit both accounts against one pool, whose renaming is applied to what the site has stored."""
    checked: Checked = site.scratch["check"]
    own = checked.weights.get(start, checked.one_hot)[:, pool.renaming]
    checked.weights[start] = own
    checked.fits.pop(start, None)
    if not len(own):
        return Account()
    scores, known = class_scores(checked.x, checked.groups, pool.weight * own, pool.sums)
    judged = np.flatnonzero(known[np.arange(len(own)), checked.labels] & (known.sum(axis=1) > 1))
    if len(judged) < max(site.min_class_count, 2):
        return Account()
    scores, labels = scores[judged], checked.labels[judged]
    fit = noisy_fit(scores, labels)
    checked.fits[start] = judged, fit
    enough = np.bincount(labels, minlength=site.classes)[:, None] >= site.min_class_count
    return Account(
        clean=Aggregate(count=len(judged), values=clean_fits(scores, labels, renamings(site.classes))),
        noisy=fit.log_likelihood,
        table=CountTable(rows=fit.counts * enough * (1 + 1e-9)),  # rounding must not push a row under the limit
        wrong=float(noise_rates(fit.counts, renamings(site.classes))[0]),
        judged=len(judged),
        agreement=float((scores.argmax(axis=1) == labels).mean()),
    )


@Step
def explain_labels(site: Site[CheckSettings], request: Pools) -> Accounts:
    """Fit both accounts for each start, and change nothing."""
    return Accounts(accounts=[_account(site, start, pool) for start, pool in enumerate(request.pools)])


@Step
def reweigh_scans(site: Site[CheckSettings], request: Pools) -> Accounts:
    """Fit both accounts for each start, and report new sums: by posterior if flagged, and else by label."""
    checked: Checked = site.scratch["check"]
    accounts = explain_labels.run(site, request)
    for start, (account, pool) in enumerate(zip(accounts.accounts, request.pools, strict=True)):
        weights = checked.one_hot.copy()
        if account.judged and (account.flagged(site.settings)[0] if pool.believed is None else not pool.believed):
            judged, fit = checked.fits[start]
            weights[judged] = fit.posterior * weights[judged].sum(axis=1, keepdims=True)
        checked.weights[start] = _reportable(weights, site.min_class_count)
        account.sums = _sums(checked, checked.weights[start])
    return accounts
