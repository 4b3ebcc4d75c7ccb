"""Scoring the model at the coordinator, on its own test set."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import softmax

from octfl.common.errors import InputError
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache, Rows
from octfl.data.cases import case_numbers, members, patient_groups
from octfl.data.class_map import ClassMap
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import Inventory, Scan
from octfl.evaluation.cases import Answers, answers_by_case
from octfl.federation.config import CoordinatorConfig
from octfl.federation.method import State
from octfl.federation.server.checkpoint import TestScores
from octfl.federation.server.federation import Federation
from octfl.federation.server.frozen_encoder import SharedEncoder
from octfl.federation.settings import RunSettings
from octfl.models.backbones import Classifier
from octfl.models.frozen import FROZEN, has_trunk
from octfl.models.heads import HEADS
from octfl.models.weights import Weights
from octfl.training.device import choose_compute, on_all_cores
from octfl.training.embedding import Embedder
from octfl.training.features import Features
from octfl.training.loop import outputs, probabilities
from octfl.training.networks import Networks


def require_finite_outputs(federation: Federation, state: State) -> None:
    """Try a trained encoder on a ramp of grey, since one huge last step leaves its weights and its loss finite."""
    settings = federation.settings
    if not state.weights or settings.network.startswith(FROZEN):
        return
    rows, columns = settings.preparation.shape
    ramp = np.linspace(0, 255, rows * columns).astype(np.uint8).reshape(1, rows, columns)
    network = federation.model(state.weights, head=HEADS[state.head_kind])
    probabilities(network, Rows(ramp, np.arange(1)), federation.compute)


def scans_to_score(inventory: Inventory, classes: Sequence[str], class_map: ClassMap) -> list[Scan]:
    """Select the scans whose label means one class. Refuse a test set with none, or a class that the run lacks."""
    folder = inventory.folder
    held = class_map.classes_among(inventory.class_counts())
    if not held:
        raise InputError(f"The test set {folder} has no labels. Put its scans in class folders, or add labels.csv.")
    unknown = [name for name in held if name not in classes]
    if unknown:
        raise InputError(
            f"The test set {folder} has the class '{unknown[0]}', but the run's classes are {', '.join(classes)}. "
            "Correct its spelling, map it under 'class_map', or list it in 'classes'."
        )
    scored = {label for label in inventory.class_counts() if class_map.class_of(label)}
    return [scan for scan in inventory.scans if scan.label in scored]


class CentralTest:
    """The coordinator's own test set. Only the round loop holds it; no method can reach it.

    Attributes:
        cases: The scans of each case of several slices, which is scored once.
    """

    def __init__(self, folder: Path, config: CoordinatorConfig, settings: RunSettings) -> None:
        cache = Cache(config.cache_folder)
        self._classes = settings.classes or []
        inventory = take_inventory(folder, cache, preparation=settings.preparation)
        class_map = settings.mapping
        scans = scans_to_score(inventory, self._classes, class_map)
        self._labels = np.array([self._classes.index(class_map.class_of(scan.label) or "") for scan in scans])
        self._patients = patient_groups(scans)
        self._case_numbers = case_numbers(scans)
        self.cases = members(self._case_numbers)
        self._compute = choose_compute(config.device)
        self._images = self._compute.hold(prepared_images(cache, settings.preparation, scans))
        self._backbone = settings.network
        self._networks = Networks(settings.network, len(self._classes), self._compute)
        self._embed = Embedder(folder, scans, cache, self._compute)

    def use_features(self, encoder: SharedEncoder) -> None:
        """Score layers on the encoder's features from now on. They are computed as prediction computes them."""
        description = encoder.description
        self._embed.trunks[description.sha256] = encoder.trunk
        with on_all_cores():
            rows = self._embed.rows(self._backbone.removeprefix(FROZEN), description.sha256, exact=True)
        self._images = Features([rows], description.mean, description.scale, self._compute.device)
        self._compute = replace(self._compute, autocast_type=None)

    def _network(self, state: State) -> Classifier:
        return self._networks(state.weights, head=HEADS[state.head_kind])

    def _answers(self, by_scan: np.ndarray, state: State) -> Answers:
        return answers_by_case(by_scan, self._labels, self._case_numbers, self._patients, state.volume_rule())

    def _probabilities(self, state: State, *, exact: bool) -> np.ndarray:
        """Shape (N, C). Unless `exact`, a trained encoder runs at the lower precision of training."""
        if has_trunk(state.weights):  # its features are cached, so all scores take one pass
            with on_all_cores():
                return self._embed.classify(self._backbone, state.weights, HEADS[state.head_kind], len(self._classes))
        if exact:
            return probabilities(self._network(state), self._images, self._compute)
        _, logits = outputs(self._network(state), self._images, self._compute)
        return softmax(logits, axis=1)

    def score(self, state: State) -> np.ndarray:
        """The confusion matrix, (C, C), by label (rows) and prediction (columns)."""
        return self._answers(self._probabilities(state, exact=False), state).confusion()

    def in_detail(self, state: State) -> TestScores:
        """Each case's probabilities, as prediction gives them."""
        return TestScores(**vars(self._answers(self._probabilities(state, exact=True), state)))

    def under_heads(self, state: State) -> Callable[[Weights], np.ndarray]:
        """Make a `score` for any Mahalanobis head on the encoder of the state, which must have such a head itself."""
        features, _ = outputs(self._network(state), self._images, self._compute)

        def score(head: Weights) -> np.ndarray:
            logits = features @ head["discriminants"].T + head["offsets"]
            return self._answers(softmax(logits, axis=1), state).confusion()

        return score
