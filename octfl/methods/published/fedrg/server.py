"""FedRG at the coordinator."""

import numpy as np

from octfl.common.seeds import draw_seed
from octfl.federation.method import State
from octfl.federation.protocol.messages import Model
from octfl.methods.baselines.fedavg import averaged
from octfl.methods.common.head_first import HeadFirst
from octfl.methods.common.schedules import require_rounds, share_of_rounds
from octfl.methods.published.fedrg.client import pretrain, train_absorbing
from octfl.methods.settings import FedRgSettings
from octfl.models.heads import LinearHead, Projector, head_of, with_head
from octfl.models.weights import seeded, weights_of


class FedRgState(State):
    """FedRG's state: the model, and its linear head, which is set aside while pre-training uses a projector."""

    head: dict[str, np.ndarray] = {}


class FedRg(HeadFirst[FedRgSettings, FedRgState]):
    """FedRG's rounds: contrastive pre-training, then training through each site's transition matrix."""

    settings_type = FedRgSettings
    state_type = FedRgState
    steps = (*HeadFirst.steps, pretrain, train_absorbing)

    @classmethod
    def loss_terms(cls, settings: FedRgSettings) -> list[str]:
        return ["contrast of two views", "reverse cross entropy", "flagged scans through a transition matrix"]

    @classmethod
    def check(cls, settings: FedRgSettings, sites: list[str]) -> None:
        require_rounds(settings.rounds, 2, "fedrg trains first without labels and then with them")

    def start(self) -> FedRgState:
        state = super().start()
        with seeded(draw_seed(self.federation.rng("projector"))):
            projector = Projector(self.settings.dimensions()["features"])
        state.head = head_of(state.weights)
        state.weights = with_head(state.weights, weights_of(projector))
        state.head_kind = Projector.kind
        return state

    def round(self, state: FedRgState, t: int) -> None:
        federation = self.federation
        pretraining_rounds = min(share_of_rounds(state.planned, self.settings.pretraining_share), state.planned - 1)
        if t < pretraining_rounds:
            averaged(federation, state, pretrain, Model(weights=state.weights))
            return
        if state.head:
            state.weights = with_head(state.weights, state.head)
            state.head_kind = LinearHead.kind
            state.head = {}
        replies = averaged(federation, state, train_absorbing, Model(weights=state.weights))
        federation.measures["flagged"] = {site: reply.flagged for site, reply in replies.items()}
