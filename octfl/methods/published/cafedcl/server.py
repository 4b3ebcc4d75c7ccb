"""CAFedCL at the coordinator."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.spatial.distance import pdist

from octfl.common.errors import InputError, RunError
from octfl.common.seeds import draw_seed
from octfl.federation.evaluation import Model
from octfl.federation.method import Method, State
from octfl.methods.baselines.fedavg import adopt
from octfl.methods.common.vectors import blend, unit
from octfl.methods.published.cafedcl.client import (
    TEMPERATURE,
    Prototype,
    PrototypeRequest,
    Prototypes,
    report_prototypes,
    train_to_prototypes,
)
from octfl.methods.settings import CafedclSettings
from octfl.models.heads import PrototypeHead, with_head
from octfl.models.weights import seeded, weights_of

_KEY = "head.prototypes"


class CafedclState(State):
    """CAFedCL's state: the model, the trust in each prototype, (C,), and the classes ever reported."""

    trust: np.ndarray
    reported: list[int] = []


def simplex(classes: int, width: int) -> np.ndarray:
    """The corners of a regular simplex, (C, width): unit vectors as far apart as they can be."""
    return np.pad(unit(np.eye(classes) - 1 / classes), ((0, 0), (0, width - classes)))


def merged_prototype(old: np.ndarray, reports: Sequence[Prototype], momentum: float) -> tuple[np.ndarray, float]:
    """A class's new prototype, and the trust in it. Without reports it stays, untrusted."""
    total = sum((report.confidence * report.direction.values for report in reports), np.zeros_like(old))
    if np.linalg.norm(total) < 1e-6:
        return old, 0
    mixed = blend(unit(total), old, momentum)
    trust = 1 - math.prod(1 - report.confidence for report in reports)
    return unit(mixed if np.linalg.norm(mixed) >= 1e-6 else total), trust


def shares_by_confidence(sites: Mapping[str, Mapping[int, Prototype]]) -> dict[str, float]:
    """Each site's share of all confidence. A site with none is left out."""
    sums = {site: sum(report.confidence for report in by_class.values()) for site, by_class in sites.items()}
    return {site: total / sum(sums.values()) for site, total in sums.items() if total}


def _sound(report: Prototype) -> bool:
    return 0 <= report.confidence <= 1 and abs(np.linalg.norm(report.direction.values) - 1) < 1e-3


class Cafedcl(Method[CafedclSettings, CafedclState]):
    """CAFedCL's rounds: train to the prototypes, then average models and prototypes by confidence."""

    settings_type = CafedclSettings
    state_type = CafedclState
    steps = (train_to_prototypes, report_prototypes)

    @classmethod
    def loss_terms(cls, settings: CafedclSettings) -> list[str]:
        terms = ["logit adjustment", "alignment with the shared prototypes", "margin between prototypes"]
        return terms + ["synthetic scans of rare classes"] * settings.tail_augmentation

    @classmethod
    def check(cls, settings: CafedclSettings, sites: list[str]) -> None:
        classes = len(settings.classes or [])
        if classes > settings.embedding_size:
            raise InputError(
                f"'embedding_size' is {settings.embedding_size}, for {classes} classes. Raise it to {classes}."
            )
        if classes and settings.margin > (widest := math.sqrt(2 * classes / (classes - 1))):
            raise InputError(
                f"'margin' is {settings.margin}, but {classes} prototypes lie at most {widest:.3f} apart. Lower it."
            )

    def start(self) -> CafedclState:
        sizes = self.settings.dimensions()
        with seeded(draw_seed(self.federation.rng("projection"))):
            head = PrototypeHead(sizes["features"], sizes["classes"], sizes["embedding"])
        head.prototypes.copy_(torch.from_numpy(simplex(sizes["classes"], sizes["embedding"]) / TEMPERATURE))
        weights = with_head(self.federation.starting_model(keep_head=False).weights, weights_of(head))
        return CafedclState(weights=weights, trust=np.zeros(sizes["classes"]))

    def _accepted(self, replies: Mapping[str, Prototypes]) -> dict[str, dict[int, Prototype]]:
        for site, reply in replies.items():
            if not all(map(_sound, reply.by_class.values())):
                self.federation.reject(site)
        sites = {site: reply.by_class for site, reply in replies.items() if site not in self.federation.missing}
        if not any(sites.values()):
            raise RunError("No site could report a prototype, since none holds 'min_class_count' scans of a class.")
        classes = self.federation.classes
        self.federation.measures["confidence"] = {
            site: {classes[c]: report.confidence for c, report in found.items()} for site, found in sites.items()
        }
        if self.settings.tail_augmentation:
            self.federation.measures["synthetic"] = {s: sum(r.synthetic for r in f.values()) for s, f in sites.items()}
        return sites

    def _merge(
        self, state: CafedclState, old: np.ndarray, sites: Mapping[str, Mapping[int, Prototype]], momentum: float
    ) -> None:
        merged = [
            merged_prototype(row * TEMPERATURE, [found[c] for found in sites.values() if c in found], momentum)
            for c, row in enumerate(old.astype(np.float64))
        ]
        state.weights = state.weights | {_KEY: (np.stack([row for row, _ in merged]) / TEMPERATURE).astype(np.float32)}
        state.trust = np.array([trust for _, trust in merged], dtype=np.float64)
        state.reported = sorted({*state.reported, *np.flatnonzero(state.trust).tolist()})

    def round(self, state: CafedclState, t: int) -> None:
        ramp, old = min(1, t / math.ceil(state.planned / 5)), state.weights[_KEY]
        request = PrototypeRequest(weights=state.weights, pull=ramp * state.trust, first=t == 0)
        replies = self.federation.ask_all(train_to_prototypes, request)
        sites = self._accepted(replies)
        updates = {site: update for site in sites if (update := replies[site].update)}
        adopt(self.federation, state, updates, shares_by_confidence({site: sites[site] for site in updates}))
        self._merge(state, old, sites, momentum=0.5)

    def close(self, state: CafedclState) -> None:
        sites = self._accepted(self.federation.ask_all(report_prototypes, Model(weights=state.weights)))
        self._merge(state, state.weights[_KEY], sites, momentum=0)
        for c, name in enumerate(self.federation.classes):
            if c not in state.reported:
                state.note(f"No site could report {name}, so its prototype is still the arbitrary one it began as.")
        if pdist(state.weights[_KEY] * TEMPERATURE).min() < 0.1:
            state.note("Two classes' prototypes nearly coincide, so the model can hardly tell them apart.")
