"""The FedSIR family at the coordinator."""

from collections.abc import Mapping
from typing import ClassVar, TypeVar

import numpy as np

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.common.seeds import draw_seed
from octfl.federation.method import Judgement, State
from octfl.federation.protocol.messages import Model
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, adopt, averaging_round, train
from octfl.methods.common.averaging import combine, shares_by_distance, shares_by_size
from octfl.methods.common.judging import Judging
from octfl.methods.common.trust import override_trusted
from octfl.methods.published.fedsir import spectral
from octfl.methods.published.fedsir.client import (
    StageOneReply,
    StageOneRequest,
    StageTwoRequest,
    SubspaceRequest,
    describe_classes,
    relabel_scans,
    train_alone,
    train_distilling,
)
from octfl.methods.published.fedsir.settings import (
    FedSirSettings,
    StageOneSettings,
    distillation_weight,
    relabel_rounds,
)
from octfl.models.weights import Weights

SettingsT = TypeVar("SettingsT", bound=StageOneSettings)
_DESCRIPTORS = ("mean_similarity", "mean_square_similarity", "max_similarity")


class FedSirState(State):
    """The FedSIR family's state.

    Attributes:
        reference: The average of the clean sites' models, whose features are used for relabelling.
        owed: The noisy sites that have yet to do the latest scheduled relabelling.
    """

    reference: dict[str, np.ndarray] = {}
    owed: list[str] = []


def _class_similarities(similarity: np.ndarray, classes: list[str]) -> dict[str, dict[str, float]]:
    """A site's matrix of class similarities, by name, without the classes that it did not compare."""
    compared = np.flatnonzero(similarity.diagonal())
    return {
        classes[row]: {classes[column]: round(float(similarity[row, column]), 6) for column in compared}
        for row in compared
    }


class _StageOne(Judging[SettingsT, FedSirState]):
    """The base of the family: Stage I, which finds the noisy sites."""

    state_type = FedSirState
    oct_variant: ClassVar[bool] = True
    """Whether Stage I is OCT-FedSIR's, which adds logit adjustment, class balancing and a third descriptor."""

    @classmethod
    def check(cls, settings: SettingsT, sites: list[str]) -> None:
        if settings.judges_as_published and len(sites) < 3 and not settings.trusted_sites:
            raise InputError(
                "Splitting fewer than three sites by their descriptors means nothing. Name the clean one in "
                "'trusted_sites', or set 'identify' to confirmed."
            )

    def _train_alone(self, weights: Weights, sites: list[str], logit_adjust: bool) -> dict[str, StageOneReply]:
        log.info("Stage I: %d sites train alone for %d epochs", len(sites), self.settings.stage1_epochs)
        sizes = [self.federation.roster.samples[site] for site in self.federation.sites]
        request = StageOneRequest(
            weights=weights,
            logit_adjust=logit_adjust and self.oct_variant,
            learning_rate=self.settings.stage1_rate(float(np.median(sizes))),
            compare_classes=self.settings.judges_as_published,
            balance_classes=self.oct_variant,
        )
        return self.federation.ask(train_alone, dict.fromkeys(sites, request))

    def _judge_descriptors(self, descriptors: Mapping[str, np.ndarray]) -> dict[str, Judgement]:
        """Split the sites with a Gaussian mixture. Among fewer than three, all that are not trusted count as noisy."""
        if len(descriptors) < 3:
            if not self.settings.trusted_sites:
                raise RunError(
                    f"Only {len(descriptors)} sites hold two classes to compare, too few to split. Name a clean site "
                    "in 'trusted_sites', or set 'identify' to confirmed."
                )
            reason = "It is not in 'trusted_sites', and the sites are too few to compare."
            return {site: Judgement(verdict="noisy", reason=reason) for site in descriptors}
        seed = draw_seed(self.federation.rng("mixture"))
        posteriors = spectral.noisy_posteriors(np.stack(list(descriptors.values())), seed)
        judgements = {}
        for site, posterior in zip(descriptors, posteriors, strict=True):
            if posterior > 0.5:
                reason = "It falls among the sites whose classes look more alike."
                judgements[site] = Judgement(verdict="noisy", reason=reason)
            else:
                reason = "It falls among the sites whose classes look less alike."
                judgements[site] = Judgement(verdict="clean", reason=reason)
        return judgements

    def _split_sites(self, replies: Mapping[str, StageOneReply]) -> dict[str, Judgement]:
        """Judge every site by its Stage I reply, with its descriptors and class similarities as the evidence."""
        names = _DESCRIPTORS if self.oct_variant else _DESCRIPTORS[:2]
        descriptors = {
            site: reply.descriptors.values[: len(names)] for site, reply in replies.items() if reply.descriptors
        }
        judgements = {}
        for site in self.federation.sites:
            reason = "It has no two classes to compare." if site in replies else "It missed Stage I."
            judgements[site] = Judgement(verdict="undetermined", reason=reason)
        judgements |= self._judge_descriptors(descriptors)
        for site, values in descriptors.items():
            evidence = dict(zip(names, values.round(6).tolist(), strict=True))
            similarity = replies[site].similarity
            if similarity:
                evidence["class_similarity"] = _class_similarities(similarity.values, self.federation.classes)
            judgements[site].evidence = evidence
        return override_trusted(judgements, self.settings.trusted_sites)

    def _identify(self, logit_adjust: bool) -> tuple[FedSirState, dict[str, StageOneReply]]:
        """Find the noisy sites. Returns the first state, and the Stage I models, of which the label check has none."""
        state = super().start()
        if not self.settings.judges_as_published:
            return state, {}
        replies = self._train_alone(state.weights, self.federation.sites, logit_adjust)
        state.judgements = self._split_sites(replies)
        return state, replies


class SpectralPruning(_StageOne[StageOneSettings]):
    """Spectral pruning: Stage I, then federated averaging over the clean sites alone."""

    settings_type = StageOneSettings
    steps = (*Judging.steps, train_alone, train)

    @classmethod
    def loss_terms(cls, settings: StageOneSettings) -> list[str]:
        return [f"{LOGIT_ADJUSTMENT} in Stage I"] if settings.judges_as_published else []

    def start(self) -> FedSirState:
        state, _ = self._identify(logit_adjust=True)
        if not self.unsuspected_sites(state):
            raise RunError("No site was found clean, so none is left to train. Name one in 'trusted_sites'.")
        return state

    def round(self, state: FedSirState, t: int) -> None:
        averaging_round(self.federation, state, self.unsuspected_sites(state), logit_adjust=False)


class OctFedSir(_StageOne[FedSirSettings]):
    """OCT-FedSIR: Stage I finds the noisy sites, and Stage II trains and relabels their scans."""

    settings_type = FedSirSettings
    steps = (*Judging.steps, train_alone, describe_classes, relabel_scans, train_distilling)

    @classmethod
    def loss_terms(cls, settings: FedSirSettings) -> list[str]:
        terms = []
        if settings.logit_adjust:
            terms.append(LOGIT_ADJUSTMENT)
        if settings.distill:
            terms.append("distillation from the global model")
        return terms

    def start(self) -> FedSirState:
        state, replies = self._identify(self.settings.logit_adjust)
        clean = state.sites("clean")
        if not replies and clean and state.sites("noisy"):
            replies = self._train_alone(state.weights, clean, self.settings.logit_adjust)
        updates = {site: replies[site].update for site in clean if site in replies}
        state.weights = combine(updates, shares_by_size(updates), state.weights)
        state.reference = state.weights
        return state

    def round(self, state: FedSirState, t: int) -> None:
        if self.settings.relabel and t in relabel_rounds(self.settings.rounds):
            state.owed = state.sites("noisy")
            due = state.owed
        else:  # a site that missed a relabelling catches up once it is back
            due = [site for site in state.owed if site not in self.federation.roster.missed_before]
        if due:
            self._relabel(state, due)
        self._train(state, t)

    def _class_subspaces(self, state: FedSirState) -> dict[int, spectral.Subspace] | None:
        """Merge the clean sites' spectra. None if a class lacks a subspace that an absent clean site might supply."""
        clean = state.sites("clean")
        replies = self.federation.ask(describe_classes, dict.fromkeys(clean, Model(weights=state.reference)))
        merge = spectral.pooled_subspace if self.settings.full_residual else spectral.consensus_subspace
        subspaces = {}
        for label, name in enumerate(self.federation.classes):
            subspace = merge([reply.by_class[label] for reply in replies.values() if label in reply.by_class])
            if subspace:
                subspaces[label] = subspace
            elif len(replies) < len(clean):
                return None
            else:
                state.note(f"During a relabelling no clean site supplied {name}, so no label moved to it or from it.")
        return subspaces

    def _relabel(self, state: FedSirState, sites: list[str]) -> None:
        subspaces = self._class_subspaces(state)
        if subspaces is None:
            return
        done = sites  # with fewer than two subspaces there is nothing to relabel
        if len(subspaces) >= 2:
            request = SubspaceRequest(weights=state.reference, subspaces=subspaces)
            done = list(self.federation.ask(relabel_scans, dict.fromkeys(sites, request)))
            self.federation.measures["relabelled"] = done
        state.owed = [site for site in state.owed if site not in done]

    def _train(self, state: FedSirState, t: int) -> None:
        settings = self.settings
        clean = state.sites("clean")
        noisy = state.sites("noisy")
        weight = distillation_weight(t, settings.rounds) if settings.distill else 0.0
        plain = StageTwoRequest(weights=state.weights, logit_adjust=settings.logit_adjust, distillation_weight=0)
        distilling = plain.model_copy(update={"distillation_weight": weight})
        requests = {site: distilling if site in noisy else plain for site in self.federation.sites}
        updates = self.federation.ask(train_distilling, requests)

        down_weighted = noisy if settings.distance_aware else []
        adopt(self.federation, state, updates, shares_by_distance(updates, clean, down_weighted))
        if noisy:
            clean_updates = {site: updates[site] for site in clean if site in updates}
            state.reference = combine(clean_updates, shares_by_size(clean_updates), state.reference)
        else:
            state.reference = {}  # nothing will be relabelled, so checkpoints need no second model


class FedSir(OctFedSir):
    """FedSIR: OCT-FedSIR without its additions to Stage I."""

    oct_variant = False
