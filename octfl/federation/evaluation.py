"""Scoring the model on the coordinator's test set and at each site."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from octfl.audit.store import NO_LABEL
from octfl.common.errors import InputError
from octfl.common.seeds import stream
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache, Rows
from octfl.data.cases import case_numbers, members
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import Scan, patient_groups
from octfl.federation.client.counting import count_answers, has_held_back
from octfl.federation.client.patients import patients_by_class
from octfl.federation.client.site import Site
from octfl.federation.client.whole_cases import predicted
from octfl.federation.config import CoordinatorConfig
from octfl.federation.privacy.gate import CountTable, Shape
from octfl.federation.protocol.features import OPTIONAL_STEPS
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.server.checkpoint import TestScores
from octfl.federation.settings import Settings
from octfl.federation.step import Step
from octfl.models.heads import head_name
from octfl.models.volume_rule import VolumeRule, by_case
from octfl.models.weights import Weights
from octfl.training.device import Compute, choose_compute, on_all_cores
from octfl.training.embedding import Embedder
from octfl.training.loop import confusion, count_table, outputs, probabilities
from octfl.training.networks import Networks


class Model(Record):
    """A request that carries only weights."""

    weights: dict[str, np.ndarray]


class Evaluation(Record):
    """The confusion matrix of the held-back scans, by label (rows) and prediction (columns)."""

    table: Annotated[CountTable, Shape("classes", "classes")]


def hold_back(scans: list[Scan], share: float, seed: int, site: str) -> np.ndarray:
    """Choose the scans of a random `share` of the patients, as a mask of shape (N,)."""
    groups = patient_groups(scans)
    order = stream(seed, site, "holdback").permutation(groups.max() + 1)
    return np.isin(groups, order[: round(share * len(order))])


def held_back_table(site: Site[Any], weights: Weights) -> Evaluation:
    """Score a model against the labels of the held-back scans, which no method edits."""
    labelled = np.flatnonzero(site.labels.held_back != NO_LABEL)
    images, labels = site.held_back.select(labelled), site.labels.held_back[labelled]
    patients = patients_by_class(site.labels.held_back, site.held_back_groups, site.classes)
    logits = outputs(site.model(weights), images, site.compute)[1] if len(images) else np.empty((0, site.classes))
    predictions = predicted(site, logits, site.labels.held_back_cases[labelled])
    return Evaluation(table=CountTable(rows=count_table(labels, predictions, site.classes), patients=patients))


@Step
def evaluate(site: Site[Any], request: Model) -> Evaluation:
    """Score the global model on the held-back scans."""
    return held_back_table(site, request.weights)


@Step
def score_site(site: Site[Any], request: Model) -> SiteCounts:
    """Score the final model on the held-back scans or, without enough, on the training scans and labels in force."""
    held_back = has_held_back(site)
    images, labels = (site.held_back, site.labels.held_back) if held_back else (site.images, site.labels.current)
    cases = site.labels.held_back_cases if held_back else site.labels.cases
    predictions = predicted(site, outputs(site.model(request.weights), images, site.compute)[1], cases)
    return count_answers(site, labels, predictions, held_back=held_back)


score_site.name = OPTIONAL_STEPS[0]  # no function of another package can have this name


def require_finite_outputs(networks: Networks, compute: Compute, weights: Weights, settings: Settings) -> None:
    """Try a trained model on a ramp of grey, since one huge last step leaves its weights and its loss finite."""
    if weights and head_name(weights) != "ridge":
        rows, columns = settings.preparation.shape
        ramp = np.linspace(0, 255, rows * columns).astype(np.uint8).reshape(1, rows, columns)
        probabilities(networks(weights), Rows(ramp, np.arange(1)), compute)


class CentralTest:
    """The coordinator's own test set. Only the round loop holds it; no method can reach it.

    Attributes:
        cases: The scans of each case of several slices, which is scored once.
    """

    def __init__(self, folder: Path, config: CoordinatorConfig, settings: Settings) -> None:
        cache, classes = Cache(config.cache_folder), settings.classes or []
        inventory = take_inventory(folder, cache, preparation=settings.preparation)
        scans = [scan for scan in inventory.scans if scan.label is not None]
        check_test_classes(folder, list(inventory.class_counts()), classes)
        self._labels = np.array([classes.index(scan.label or "") for scan in scans])
        self._patients, numbers = patient_groups(scans), case_numbers(scans)
        self.cases, self._first = members(numbers), np.unique(numbers, return_index=True)[1]
        self._compute = choose_compute(config.device)
        self._images = self._compute.hold(prepared_images(cache, settings.preparation, scans))
        self._model, self._network = Networks(settings.network, len(classes), self._compute), settings.network
        self._embed = Embedder(folder, scans, cache, self._compute)

    def score(self, weights: Weights, rule: VolumeRule | None = None) -> np.ndarray:
        """The confusion matrix, (C, C), by label (rows) and prediction (columns)."""
        if (
            head_name(weights) == "ridge" or self.cases
        ):  # a ridge head's features are cached, so both scores take one pass
            found = self.in_detail(weights, rule)
            return count_table(found.labels, found.probabilities.argmax(axis=1), found.probabilities.shape[1])
        return confusion(self._model(weights), self._images, self._labels, self._compute)

    def in_detail(self, weights: Weights, rule: VolumeRule | None = None) -> TestScores:
        """Each single scan's and each case's probabilities, as prediction gives them."""
        if head_name(weights) == "ridge":
            with on_all_cores():
                found = self._embed.classify(self._network, weights)
        else:
            found = probabilities(self._model(weights), self._images, self._compute)
        found, first = by_case(found, self.cases, rule), self._first
        return TestScores(probabilities=found[first], labels=self._labels[first], patients=self._patients[first])

    def under_heads(self, weights: Weights) -> Callable[[Weights], np.ndarray]:
        """Make a `score` for any Mahalanobis head on the backbone of `weights`, which must have such a head itself."""
        features = outputs(self._model(weights), self._images, self._compute)[0]

        def score(head: Weights) -> np.ndarray:
            logits = features @ head["discriminants"].T + head["offsets"]
            return count_table(self._labels, logits.argmax(axis=1), logits.shape[1])

        return score


def check_test_classes(folder: Path, held: Sequence[str], classes: Sequence[str]) -> None:
    """Refuse a test set without labels, or with a class that the run does not learn."""
    if not held:
        raise InputError(f"The test set {folder} has no labels. Put its scans in class folders, or add labels.csv.")
    if strange := [name for name in held if name not in classes]:
        raise InputError(
            f"The test set {folder} has the class '{strange[0]}', but the run's classes are {', '.join(classes)}. "
            "Correct its spelling, or list it in 'classes'."
        )
