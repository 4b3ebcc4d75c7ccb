"""Asking the sites to score the shared model. A frozen encoder is sent only to a site that lacks it."""

import numpy as np

from octfl.federation.client.scoring import EncoderOffer, ScoredModel, evaluate, hold_encoder, score_site
from octfl.federation.method import State
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.server.federation import Federation
from octfl.models.frozen import split_trunk
from octfl.models.heads import HEADS
from octfl.models.saved import model_hash
from octfl.models.weights import Weights


def can_be_scored(state: State) -> bool:
    """Whether the state holds a model that gives classes. One that is being pre-trained does not."""
    return bool(state.weights) and HEADS[state.head_kind].classifies


def supply_trunk(federation: Federation, trunk: Weights, *, optional: bool = False) -> str:
    """Send a frozen trunk to the sites that lack it, and return its hash."""
    sha256 = model_hash(trunk)
    ask = federation.ask_optional if optional else federation.ask
    replies = ask(hold_encoder, dict.fromkeys(federation.sites, EncoderOffer(sha256=sha256)))
    lacking = [site for site, reply in replies.items() if not reply.held]
    ask(hold_encoder, dict.fromkeys(lacking, EncoderOffer(sha256=sha256, weights=trunk)))
    return sha256


def scored_model(federation: Federation, state: State, *, optional: bool = False) -> ScoredModel:
    """Describe the model for the sites, and see that they hold its frozen encoder if it has one."""
    trunk, trainable = split_trunk(state.weights)
    request = ScoredModel(weights=trainable, head_kind=state.head_kind, rule=state.volume_rule())
    if trunk:
        request.encoder = supply_trunk(federation, trunk, optional=optional)
    return request


def held_back_tables(federation: Federation, state: State) -> dict[str, np.ndarray]:
    """Each site's confusion matrix of its held-back cases."""
    sites = [site for site in federation.roster.sites_with_held_back if site in federation.sites]
    replies = federation.ask(evaluate, dict.fromkeys(sites, scored_model(federation, state)))
    return {site: reply.table.rows for site, reply in replies.items()}


def final_counts(federation: Federation, state: State) -> dict[str, SiteCounts]:
    """The counts behind each site's own score. A site that fails at this last step only goes without one."""
    request = scored_model(federation, state, optional=True)
    return federation.ask_optional(score_site, dict.fromkeys(federation.sites, request))
