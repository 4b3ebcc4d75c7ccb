"""CAFedCL at the coordinator."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from scipy.spatial.distance import pdist

from octfl.common.errors import InputError, RunError
from octfl.common.seeds import draw_seed
from octfl.federation.method import Method, State
from octfl.federation.protocol.messages import Model
from octfl.methods.baselines.fedavg import adopt
from octfl.methods.common.vectors import blend, unit
from octfl.methods.published.cafedcl.client import (
    PROTOTYPES,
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

SitePrototypes = Mapping[str, Mapping[int, Prototype]]
_MOMENTUM = 0.5


class CafedclState(State):
    """CAFedCL's state: the model, the trust in each prototype, (C,), and the classes ever reported."""

    trust: np.ndarray
    reported: list[int] = []


def simplex(classes: int, width: int) -> np.ndarray:
    """The vertices of a regular simplex, (C, width): unit vectors as far apart as they can be."""
    vertices = unit(np.eye(classes) - 1 / classes)
    return np.pad(vertices, ((0, 0), (0, width - classes)))


def merge_prototypes(old: np.ndarray, reports: Sequence[Prototype], momentum: float) -> tuple[np.ndarray, float]:
    """Return a class's new global prototype, and the trust in it. Without reports it stays, with a trust of 0."""
    weighted_sum = np.zeros_like(old)
    for report in reports:
        weighted_sum = weighted_sum + report.confidence * report.direction.values
    if np.linalg.norm(weighted_sum) < 1e-6:
        return old, 0
    trust = 1 - math.prod(1 - report.confidence for report in reports)
    blended = blend(unit(weighted_sum), old, momentum)
    if np.linalg.norm(blended) < 1e-6:  # the old and the new direction cancel
        return unit(weighted_sum), trust
    return unit(blended), trust


def shares_by_confidence(prototypes: SitePrototypes) -> dict[str, float]:
    """Each site's share of the total confidence. A site with none is left out."""
    totals = {site: sum(report.confidence for report in by_class.values()) for site, by_class in prototypes.items()}
    overall = sum(totals.values())
    return {site: total / overall for site, total in totals.items() if total}


def _is_valid(report: Prototype) -> bool:
    return 0 <= report.confidence <= 1 and abs(np.linalg.norm(report.direction.values) - 1) < 1e-3


def _update_prototypes(state: CafedclState, old: np.ndarray, prototypes: SitePrototypes, momentum: float) -> None:
    """Merge the sites' prototypes into `old`, the head's tensor, and put the result into the state."""
    directions = []
    trusts = []
    for label, row in enumerate(old.astype(np.float64)):
        reports = [by_class[label] for by_class in prototypes.values() if label in by_class]
        direction, trust = merge_prototypes(row * TEMPERATURE, reports, momentum)
        directions.append(direction)
        trusts.append(trust)
    state.weights = state.weights | {PROTOTYPES: (np.stack(directions) / TEMPERATURE).astype(np.float32)}
    state.trust = np.array(trusts, dtype=np.float64)
    state.reported = sorted({*state.reported, *np.flatnonzero(state.trust).tolist()})


class Cafedcl(Method[CafedclSettings, CafedclState]):
    """CAFedCL's rounds: train towards the global prototypes, then average models and prototypes by confidence."""

    settings_type = CafedclSettings
    state_type = CafedclState
    steps = (train_to_prototypes, report_prototypes)

    @classmethod
    def loss_terms(cls, settings: CafedclSettings) -> list[str]:
        terms = ["logit adjustment", "alignment with the shared prototypes", "margin between prototypes"]
        if settings.tail_augmentation:
            terms.append("synthetic scans of rare classes")
        return terms

    @classmethod
    def check(cls, settings: CafedclSettings, sites: list[str]) -> None:
        if not settings.classes:
            return
        classes = len(settings.classes)
        if classes > settings.embedding_size:
            raise InputError(
                f"'embedding_size' is {settings.embedding_size}, for {classes} classes. Raise it to {classes}."
            )
        max_distance = math.sqrt(2 * classes / (classes - 1))
        if settings.margin > max_distance:
            raise InputError(
                f"'margin' is {settings.margin}, but {classes} prototypes lie at most {max_distance:.3f} apart. "
                "Lower it."
            )

    def start(self) -> CafedclState:
        sizes = self.settings.dimensions()
        with seeded(draw_seed(self.federation.rng("projection"))):
            head = PrototypeHead(sizes["features"], sizes["classes"], sizes["embedding"])
        head.prototypes.copy_(torch.from_numpy(simplex(sizes["classes"], sizes["embedding"]) / TEMPERATURE))
        weights = with_head(self.federation.starting_model(keep_head=False).weights, weights_of(head))
        return CafedclState(weights=weights, head_kind=PrototypeHead.kind, trust=np.zeros(sizes["classes"]))

    def round(self, state: CafedclState, t: int) -> None:
        ramp = min(1, t / math.ceil(state.planned / 5))
        old_prototypes = state.weights[PROTOTYPES]
        request = PrototypeRequest(weights=state.weights, alignment_weights=ramp * state.trust, is_first_round=t == 0)
        replies = self.federation.ask_all(train_to_prototypes, request)
        prototypes = self._valid_prototypes(replies)
        updates = {site: reply.update for site, reply in replies.items() if site in prototypes and reply.update}
        shares = shares_by_confidence({site: prototypes[site] for site in updates})
        adopt(self.federation, state, updates, shares)
        _update_prototypes(state, old_prototypes, prototypes, _MOMENTUM)

    def close(self, state: CafedclState) -> None:
        replies = self.federation.ask_all(report_prototypes, Model(weights=state.weights))
        _update_prototypes(state, state.weights[PROTOTYPES], self._valid_prototypes(replies), momentum=0)
        for label, name in enumerate(self.federation.classes):
            if label not in state.reported:
                state.note(f"No site could report {name}, so its prototype still has its arbitrary initial value.")
        if pdist(state.weights[PROTOTYPES] * TEMPERATURE).min() < 0.1:
            state.note("Two classes' prototypes nearly coincide, so the model can hardly tell them apart.")

    def _valid_prototypes(self, replies: Mapping[str, Prototypes]) -> SitePrototypes:
        """Reject the sites that sent an invalid prototype, and record and return those of the others."""
        prototypes = {}
        for site, reply in replies.items():
            if all(_is_valid(report) for report in reply.by_class.values()):
                prototypes[site] = reply.by_class
            else:
                self.federation.roster.reject(site)
        if not any(prototypes.values()):
            raise RunError("No site could report a prototype, since none holds 'min_class_count' scans of a class.")
        classes = self.federation.classes
        self.federation.measures["confidence"] = {
            site: {classes[label]: report.confidence for label, report in by_class.items()}
            for site, by_class in prototypes.items()
        }
        if self.settings.tail_augmentation:
            self.federation.measures["synthetic"] = {
                site: sum(report.synthetic for report in by_class.values()) for site, by_class in prototypes.items()
            }
        return prototypes
