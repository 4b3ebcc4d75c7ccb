"""The FedSIR family at the coordinator."""

from collections.abc import Mapping
from typing import ClassVar, TypeVar

import numpy as np

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.common.seeds import draw_seed
from octfl.federation.evaluation import Model
from octfl.federation.method import Judgement, Method, State
from octfl.methods.baselines.fedavg import LOGIT_ADJUSTMENT, adopt, averaging_round, train
from octfl.methods.common.averaging import combine, shares_by_distance, shares_by_size
from octfl.methods.common.trust import override_trusted
from octfl.methods.label_check.server import FEATURES, STEPS, require_two_sites, run_check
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
    OctFedSirSettings,
    StageOneSettings,
    distillation_weight,
    relabel_rounds,
)
from octfl.models.weights import Weights

SettingsT = TypeVar("SettingsT", bound=StageOneSettings)
_DESCRIPTORS = ("mean_similarity", "mean_square_similarity", "max_similarity")


class SirState(State):
    """The FedSIR family's state: the clean reference model, and the noisy sites yet to get the latest refresh."""

    reference: dict[str, np.ndarray] = {}
    owed: list[str] = []


class _StageOne(Method[SettingsT, SirState]):
    """The base of the family: Stage I, which finds the noisy sites."""

    state_type = SirState
    oct_variant: ClassVar[bool] = True
    """Whether Stage I is OCT-FedSIR's, which adds logit adjustment, class balancing and a third descriptor."""

    @classmethod
    def check(cls, settings: SettingsT, sites: list[str]) -> None:
        if settings.identify == "confirmed":
            require_two_sites(sites)
        elif len(sites) < 3 and not settings.trusted_sites:
            raise InputError(
                "Splitting fewer than three sites by their descriptors means nothing. Name the clean one in "
                "'trusted_sites', or set 'identify' to confirmed."
            )

    @classmethod
    def _required_features(cls, settings: SettingsT) -> set[str]:
        return FEATURES if settings.identify == "confirmed" else set()

    def _train_alone(self, weights: Weights, sites: list[str], logit_adjust: bool) -> dict[str, StageOneReply]:
        log.info("Stage I: %d sites train alone for %d epochs", len(sites), self.settings.stage1_epochs)
        sizes = [self.federation.samples[site] for site in self.federation.sites]
        request = StageOneRequest(
            weights=weights,
            logit_adjust=logit_adjust and self.oct_variant,
            learning_rate=self.settings.stage1_rate(float(np.median(sizes))),
            describe=self.settings.identify == "spectral",
            balance=self.oct_variant,
        )
        return self.federation.ask(train_alone, dict.fromkeys(sites, request))

    def _split_sites(self, replies: Mapping[str, StageOneReply]) -> dict[str, Judgement]:
        used, trusted = 3 if self.oct_variant else 2, self.settings.trusted_sites
        described = {site: r.descriptors.values[:used] for site, r in replies.items() if r.descriptors}
        if len(described) >= 3:
            seed = draw_seed(self.federation.rng("mixture"))
            posteriors = spectral.noisy_posteriors(np.stack(list(described.values())), seed)
        elif trusted:
            posteriors = np.ones(len(described))
        else:
            raise RunError(
                f"Only {len(described)} sites hold two classes to compare, too few to split. Name a clean site in "
                "'trusted_sites', or set 'identify' to confirmed."
            )
        judgements = {
            site: Judgement(
                verdict="undetermined",
                reason="It has no two classes to compare." if site in replies else "It missed Stage I.",
            )
            for site in self.federation.sites
        }
        for (site, values), posterior in zip(described.items(), posteriors, strict=True):
            alike = "more" if posterior > 0.5 else "less"
            judgements[site] = Judgement(
                verdict="noisy" if posterior > 0.5 else "clean",
                reason=f"It falls among the sites whose classes look {alike} alike."
                if len(described) >= 3
                else "It is not in 'trusted_sites', and the sites are too few to compare.",
                evidence=dict(zip(_DESCRIPTORS, values.round(6).tolist(), strict=False)),
            )
            if similarity := replies[site].similarity:
                compared = {c: name for c, name in enumerate(self.federation.classes) if similarity.values[c, c]}
                judgements[site].evidence["class_similarity"] = {
                    a: {b: round(float(similarity.values[c, d]), 6) for d, b in compared.items()}
                    for c, a in compared.items()
                }
        return override_trusted(judgements, trusted)

    def _identify(self, logit_adjust: bool) -> tuple[SirState, dict[str, StageOneReply]]:
        """Find the noisy sites. Returns the first state, and the Stage I models if that trained any."""
        state, replies = SirState(weights=self.federation.initial_weights()), {}
        if self.settings.identify == "confirmed":
            result = run_check(self.federation, self.settings)
            state.judgements, state.notes = result.judgements, result.notes
        else:
            replies = self._train_alone(state.weights, self.federation.sites, logit_adjust)
            state.judgements = self._split_sites(replies)
        return state, replies


class SpectralPruning(_StageOne[StageOneSettings]):
    """Spectral pruning: Stage I, then federated averaging over the clean sites alone."""

    settings_type = StageOneSettings
    steps = (*STEPS, train_alone, train)

    @classmethod
    def loss_terms(cls, settings: StageOneSettings) -> list[str]:
        return [f"{LOGIT_ADJUSTMENT} in Stage I"] if settings.identify == "spectral" else []

    def start(self) -> SirState:
        state, _ = self._identify(logit_adjust=True)
        if not state.sites("clean"):
            raise RunError("No site was found clean, so none is left to train. Name one in 'trusted_sites'.")
        return state

    def round(self, state: SirState, t: int) -> None:
        averaging_round(self.federation, state, state.sites("clean"), logit_adjust=False)


class OctFedSir(_StageOne[FedSirSettings]):
    """OCT-FedSIR: Stage I finds the noisy sites, and Stage II trains and relabels their scans."""

    settings_type: type[FedSirSettings] = OctFedSirSettings
    steps = (*STEPS, train_alone, describe_classes, relabel_scans, train_distilling)

    @classmethod
    def loss_terms(cls, settings: FedSirSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT] * settings.logit_adjust + ["distillation from the global model"] * settings.distill

    def start(self) -> SirState:
        state, replies = self._identify(self.settings.logit_adjust)
        clean = state.sites("clean")
        if not replies and clean and state.sites("noisy"):
            replies = self._train_alone(state.weights, clean, self.settings.logit_adjust)
        updates = {site: replies[site].update for site in clean if site in replies}
        state.weights = state.reference = combine(updates, shares_by_size(updates), state.weights)
        return state

    def _refresh_labels(self, state: SirState, sites: list[str]) -> None:
        federation = self.federation
        spectra = federation.ask(describe_classes, dict.fromkeys(state.sites("clean"), Model(weights=state.reference)))
        merge, subspaces = spectral.pooled_subspace if self.settings.full_residual else spectral.consensus, {}
        for c, name in enumerate(federation.classes):
            if subspace := merge([s.by_class[c] for s in spectra.values() if c in s.by_class]):
                subspaces[c] = subspace
            elif len(spectra) < len(state.sites("clean")):
                return  # the missing site may hold the class, so the refresh stays owed
            else:
                state.note(f"At a refresh no clean site supplied {name}, so no label moved to it or from it.")
        if len(subspaces) > 1:
            references = SubspaceRequest(weights=state.reference, subspaces=subspaces)
            sites = list(federation.ask(relabel_scans, dict.fromkeys(sites, references)))
            federation.measures["relabelled"] = sites
        state.owed = [site for site in state.owed if site not in sites]

    def round(self, state: SirState, t: int) -> None:
        federation, settings = self.federation, self.settings
        clean, noisy = state.sites("clean"), state.sites("noisy")
        scheduled = settings.relabel and t in relabel_rounds(settings.rounds)
        if scheduled:
            state.owed = noisy
        if due := [site for site in state.owed if scheduled or site not in federation.missed_before]:
            self._refresh_labels(state, due)

        plain = StageTwoRequest(weights=state.weights, logit_adjust=settings.logit_adjust, weight=0)
        distilling = plain.model_copy(update={"weight": distillation_weight(t, settings.rounds) * settings.distill})
        updates = federation.ask(train_distilling, {s: distilling if s in noisy else plain for s in federation.sites})

        adopt(federation, state, updates, shares_by_distance(updates, clean, noisy if settings.distance_aware else []))
        from_clean = {site: updates[site] for site in clean if site in updates}
        state.reference = combine(from_clean, shares_by_size(from_clean), state.reference) if noisy else {}


class FedSir(OctFedSir):
    """FedSIR: OCT-FedSIR without its additions to Stage I."""

    settings_type = FedSirSettings
    oct_variant = False
