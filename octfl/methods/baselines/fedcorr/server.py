"""FedCorr at the coordinator."""

import numpy as np

from octfl.federation.method import Judgement, State
from octfl.federation.protocol.messages import Model
from octfl.methods.baselines.fedavg import adopt
from octfl.methods.baselines.fedcorr.client import (
    RelabelRequest,
    TurnRequest,
    relabel_all,
    relabel_worst,
    train_in_turn,
    train_mixing,
)
from octfl.methods.common.averaging import measures
from octfl.methods.common.judging import Judging
from octfl.methods.common.schedules import require_rounds, share_of_rounds
from octfl.methods.common.site_split import judge_sites
from octfl.methods.settings import FedCorrSettings


class FedCorrState(State):
    """FedCorr's state.

    Attributes:
        dimensions: Each site's local intrinsic dimension in each of its turns.
        noise: Each noisy site's estimated noise rate.
        learnt: The classes that the model has trained on in Stage 2.
        owed: The noisy sites that have yet to relabel after Stage 2.
    """

    dimensions: dict[str, list[float]] = {}
    noise: dict[str, float] = {}
    learnt: list[int] = []
    owed: list[str] = []


def stage_starts(rounds: int) -> tuple[int, int]:
    """The first round of Stage 2, and the first of Stage 3."""
    stage_two = share_of_rounds(rounds, 0.05, minimum=2)
    return stage_two, stage_two + rounds // 2


class FedCorr(Judging[FedCorrSettings, FedCorrState]):
    """FedCorr's three stages: the sites train in turn, then only the clean ones fine-tune, then all train."""

    settings_type = FedCorrSettings
    state_type = FedCorrState
    steps = (*Judging.steps, train_in_turn, relabel_worst, train_mixing, relabel_all)

    @classmethod
    def loss_terms(cls, settings: FedCorrSettings) -> list[str]:
        return ["mixup", "distance from the model received, in Stage 1"]

    @classmethod
    def check(cls, settings: FedCorrSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 5, "fedcorr has three stages, and the first takes two rounds")

    def round(self, state: FedCorrState, t: int) -> None:
        stage_two, stage_three = stage_starts(state.planned)
        # Relabelling runs as the next round begins, so that each round trains on one set of labels.
        if 0 < t <= stage_two:
            self._relabel_worst(state)
        if t < stage_two:
            self._train_in_turn(state)
            if self.settings.judges_as_published:
                self._judge_by_dimension(state, t)
        elif t < stage_three:
            self._fine_tune_at_clean_sites(state)
        else:
            if t == stage_three:
                state.owed = state.sites("noisy")
            if state.owed:
                self._relabel_all(state)
            self._train_with_mixup(state, self.federation.sites)

    def _train_in_turn(self, state: FedCorrState) -> None:
        """Pass the model from site to site, in random order."""
        federation = self.federation
        updates = {}
        for site in federation.rng("order").permutation(federation.sites).tolist():
            request = TurnRequest(weights=state.weights, noise_rate=state.noise.get(site, 0))
            reply = federation.ask(train_in_turn, {site: request}).get(site)
            if reply:
                updates[site] = reply.update
                state.weights = reply.update.weights
                state.dimensions.setdefault(site, []).append(reply.dimension)
        federation.measures |= measures(dict(sorted(updates.items())), {})

    def _judge_by_dimension(self, state: FedCorrState, t: int) -> None:
        federation = self.federation
        missed = Judgement(verdict="undetermined", reason="It missed Stage 1.")
        state.judgements = dict.fromkeys(federation.sites, missed)
        # The paper's cumulative score, with a site's mean standing in for any turn that it missed.
        cumulative = {site: np.mean(values) * (t + 1) for site, values in sorted(state.dimensions.items())}
        judge_sites(federation, state, cumulative, "intrinsic dimension of predictions")
        if len(federation.classes) == 2:
            state.note("With two classes all predictions lie on a line, so FedCorr can hardly tell noisy sites.")

    def _relabel_worst(self, state: FedCorrState) -> None:
        noisy = state.sites("noisy")
        had_a_turn = [site for site in noisy if site in state.dimensions]
        replies = self.federation.ask(relabel_worst, dict.fromkeys(had_a_turn, Model(weights=state.weights)))
        state.noise = {site: state.noise.get(site, 1) for site in noisy}
        for site, reply in replies.items():
            state.noise[site] = reply.noise
            state.judgements[site].evidence["estimated_noise"] = reply.noise
        if replies:
            self.federation.measures["relabelled"] = list(replies)

    def _relabel_all(self, state: FedCorrState) -> None:
        learnt = np.isin(np.arange(len(self.federation.classes)), state.learnt)
        request = RelabelRequest(weights=state.weights, learnt=learnt)
        replies = self.federation.ask(relabel_all, dict.fromkeys(state.owed, request))
        state.owed = [site for site in state.owed if site not in replies]
        self.federation.measures["relabelled"] = list(replies)

    def _fine_tune_at_clean_sites(self, state: FedCorrState) -> None:
        nearly_clean = [site for site, rate in state.noise.items() if rate <= self.settings.clean_limit]
        sites = [*nearly_clean, *self.unsuspected_sites(state), *self.settings.trusted_sites]
        trained_classes = self._train_with_mixup(state, sites)
        state.learnt = sorted(trained_classes.union(state.learnt))

    def _train_with_mixup(self, state: FedCorrState, sites: list[str]) -> set[int]:
        """Do a round of federated averaging over `sites`. Returns the classes that they hold."""
        replies = self.federation.ask(train_mixing, dict.fromkeys(sites, Model(weights=state.weights)))
        adopt(self.federation, state, {site: reply.update for site, reply in replies.items()})
        classes: set[int] = set()
        for reply in replies.values():
            if reply.holds:
                classes.update(np.flatnonzero(reply.holds.values).tolist())
        return classes
