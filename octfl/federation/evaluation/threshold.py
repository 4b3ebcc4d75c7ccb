"""Choosing the threshold for referral, on training patients that were left out of the fit."""

from typing import Annotated, Any

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import counted, fold, suggest
from octfl.evaluation.ranking import BINS, bins_of, threshold_for
from octfl.federation.client.site import Site
from octfl.federation.evaluation.left_out import LeftOut
from octfl.federation.evaluation.messages import Pooled
from octfl.federation.method import State
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import ForSites, PerSite, Shape
from octfl.federation.server.federation import Federation
from octfl.federation.server.roster import SitesMissing
from octfl.federation.settings import StudySettings
from octfl.federation.step import MaskedStep, Step
from octfl.models.referral import UNTUNED, Referral


class Referable(Record):
    """The classes that need referral, and the sites whose cases count: under recorded labels, or `edited` ones."""

    classes: list[str]
    sites: list[str]
    edited: bool


class ReferableScores(Record):
    """The histogram of the scores of a site's referable cases."""

    histogram: Annotated[np.ndarray, Shape(BINS), ForSites]


class PooledScores(Record):
    """The total of `ReferableScores`."""

    histogram: Pooled


class Threshold(Record):
    """The threshold, unless there are too few cases, and their number. Both follow from the total alone."""

    value: Annotated[float | None, PerSite]
    cases: Annotated[int, PerSite]


@MaskedStep
def sum_referable_scores(site: Site[Any], request: Referable) -> ReferableScores:
    """Report the histogram, which only the sites can read."""
    left_out = site.working(LeftOut)
    answers = left_out.edited if request.edited else left_out.recorded
    classes = site.settings.classes
    positive = np.isin(classes, request.classes)[answers.labels] & (site.name in request.sites)
    scores = Referral(request.classes, UNTUNED).scores(answers.probabilities[positive], classes)
    return ReferableScores(histogram=np.bincount(bins_of(scores), minlength=BINS))


@Step
def pick_threshold(site: Site[Any], request: PooledScores) -> Threshold:
    """Work out the threshold for the coordinator."""
    histogram = np.asarray(request.histogram).round()
    cases = int(histogram.sum())
    if cases < max(site.min_class_count, 1):
        return Threshold(value=None, cases=0)
    return Threshold(value=threshold_for(histogram, site.settings.target_sensitivity), cases=cases)


STEPS = (sum_referable_scores, pick_threshold)


def referable_classes(referable: list[str], classes: list[str]) -> list[str]:
    """The setting `referable`, in the spelling and order of `classes`. Raises `InputError` unless it divides them."""
    for name in referable:
        if fold(name) not in map(fold, classes):
            raise InputError(f"'referable' names '{name}', which is not a class of the run. {suggest(name, classes)}")
    found = [name for name in classes if fold(name) in map(fold, referable)]
    if found == classes:
        raise InputError("'referable' names every class, so all would be referred. Leave out the healthy one.")
    return found


def _ask_one(federation: Federation, request: PooledScores) -> Threshold:
    for site in federation.sites:
        replies = federation.ask(pick_threshold, {site: request})
        if replies:
            return replies[site]
    raise SitesMissing(f"No site could give the threshold for referral. {federation.roster.describe_missing()}")


def choose_threshold(federation: Federation, state: State) -> None:
    """Give the state its rule for referral, if the run has `referable`. The sites must have kept their `LeftOut` cases.

    A healthy scan with a referable label would drag the threshold down, so the sites whose labels are in doubt are
    passed over. If that is all of them, their labels in force are used.
    """
    settings = federation.settings
    if not (isinstance(settings, StudySettings) and settings.referable):
        return
    referable = referable_classes(settings.referable, federation.classes)
    undoubted = [site for site in federation.sites if site not in state.sites("noisy")]
    request = Referable(classes=referable, sites=undoubted or federation.sites, edited=not undoubted)
    total = federation.sum(sum_referable_scores, request).total
    threshold = _ask_one(federation, PooledScores(histogram=total.histogram))
    target = settings.target_sensitivity
    if threshold.value is None:
        state.referral = Referral(referable, UNTUNED)
        state.note(f"Too few referable cases were left out of the fit to choose a threshold, so it is {UNTUNED}.")
        return
    state.referral = Referral(referable, threshold.value, target)
    reachable = threshold.cases / (threshold.cases + 1)
    if reachable < target:
        state.note(
            f"The threshold for referral rests on only {counted(threshold.cases, 'referable case')}. It refers them "
            f"all, and yet can be expected to find only {reachable:.0%} of new ones."
        )
