"""FedCorr at the coordinator."""

import numpy as np

from octfl.federation.evaluation import Model
from octfl.federation.method import Judgement, Method, State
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
from octfl.methods.common.schedules import require_rounds, share_of
from octfl.methods.common.site_split import judge_sites
from octfl.methods.settings import FedCorrSettings


class CorrState(State):
    """FedCorr's state: the sites' dimensions and noise, the classes seen in Stage 2, and who must yet relabel."""

    dimensions: dict[str, list[float]] = {}
    noise: dict[str, float] = {}
    learnt: list[int] = []
    owed: list[str] = []


def stage_ends(rounds: int) -> tuple[int, int]:
    """The first round of Stage 2, and of Stage 3."""
    first = share_of(rounds, 0.05, least=2)
    return first, first + rounds // 2


class FedCorr(Method[FedCorrSettings, CorrState]):
    """FedCorr's three stages: training in turn, fine-tuning at the clean sites, and training everywhere."""

    settings_type = FedCorrSettings
    state_type = CorrState
    steps = (train_in_turn, relabel_worst, train_mixing, relabel_all)

    @classmethod
    def loss_terms(cls, settings: FedCorrSettings) -> list[str]:
        return ["mixup", "distance from the model received, in Stage 1"]

    @classmethod
    def check(cls, settings: FedCorrSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 5, "fedcorr has three stages, and the first takes two rounds")

    def _visit_in_turn(self, state: CorrState, t: int) -> None:
        federation, updates = self.federation, {}
        for site in federation.rng("order").permutation(federation.sites).tolist():
            request = TurnRequest(weights=state.weights, noise=state.noise.get(site, 0))
            if reply := federation.ask(train_in_turn, {site: request}).get(site):
                state.weights, updates[site] = reply.update.weights, reply.update
                state.dimensions.setdefault(site, []).append(reply.dimension)
        federation.measures |= measures(dict(sorted(updates.items())), {})
        state.judgements = dict.fromkeys(
            federation.sites, Judgement(verdict="undetermined", reason="It missed Stage 1.")
        )
        totals = {site: np.mean(found) * (t + 1) for site, found in sorted(state.dimensions.items())}
        judge_sites(federation, state, totals, "intrinsic dimension of predictions")
        if len(federation.classes) == 2:
            state.note("With two classes all predictions lie on a line, so FedCorr can hardly tell noisy sites.")

    def _relabel_worst(self, state: CorrState) -> None:
        """Relabel after a round of Stage 1. It runs as the next begins, so a round trains on one set of labels."""
        noisy = state.sites("noisy")
        replies = self.federation.ask(relabel_worst, dict.fromkeys(noisy, Model(weights=state.weights)))
        state.noise = {site: replies[site].noise if site in replies else state.noise.get(site, 1) for site in noisy}
        for site, reply in replies.items():
            state.judgements[site].evidence["estimated_noise"] = reply.noise
        if replies:
            self.federation.measures["relabelled"] = list(replies)

    def _relabel_all(self, state: CorrState) -> None:
        learnt = np.isin(np.arange(len(self.federation.classes)), state.learnt)
        done = self.federation.ask(
            relabel_all, dict.fromkeys(state.owed, RelabelRequest(weights=state.weights, learnt=learnt))
        )
        state.owed = [site for site in state.owed if site not in done]
        self.federation.measures["relabelled"] = list(done)

    def round(self, state: CorrState, t: int) -> None:
        federation, (second, third) = self.federation, stage_ends(state.planned)
        if 0 < t <= second:
            self._relabel_worst(state)
        if t < second:
            self._visit_in_turn(state, t)
            return
        if t == third:
            state.owed = state.sites("noisy")
        if state.owed:
            self._relabel_all(state)
        sound = [site for site, noise in state.noise.items() if noise <= self.settings.clean_limit]
        sites = federation.sites if t >= third else [*sound, *state.sites("clean"), *self.settings.trusted_sites]
        replies = federation.ask(train_mixing, dict.fromkeys(sites, Model(weights=state.weights)))
        adopt(federation, state, {site: reply.update for site, reply in replies.items()})
        if t < third:
            held = {int(c) for reply in replies.values() if reply.holds for c in np.flatnonzero(reply.holds.values)}
            state.learnt = sorted(held.union(state.learnt))
