"""Another package's method, written from the manual of 0.1.0."""

from typing import Annotated

import numpy as np
from torch.nn.functional import cross_entropy

from octfl import extend
from octfl.extend import Aggregate, Judgement, Method, Model, Proposal, Record, Settings, Shape, Site, State, Step


class PluginSettings(Settings):
    shift: int = 1


class Means(Record):
    by_class: Annotated[dict[int, Aggregate], Shape("features")]


@Step
def shift_first_label(site: Site[PluginSettings], request: Model) -> Means:
    features, _ = site.score(site.model(request.weights))
    labels = site.labels.given.copy()
    labels[0] = (labels[0] + site.settings.shift) % site.classes
    proposal = Proposal(labels, "It comes first.", {"draw": site.rng("draw").random(len(labels))})
    site.labels.propose(proposal)
    mean = Aggregate(count=len(features), values=features.mean(axis=0))
    site.remember("means", Means(by_class={0: mean}))
    return site.recall("means", Means)


@Step
def train(site: Site[PluginSettings], request: Model) -> extend.Update:
    def loss(model, batch):
        return cross_entropy(model(batch.augment(batch.plain)), batch.take(site.labels.current))

    return extend.trained(site, site.model(request.weights), loss)


class Plugin(Method[PluginSettings, State]):
    """Changes each site's first label."""

    settings_type = PluginSettings
    state_type = State
    steps = (shift_first_label, train)

    def round(self, state, t):
        federation, model = self.federation, Model(weights=state.weights)
        means = federation.ask(shift_first_label, dict.fromkeys(federation.sites, model))
        extend.adopt(federation, state, federation.ask_all(train, model))
        federation.measures["scans"] = int(np.sum([reply.by_class[0].count for reply in means.values()]))
        state.judgements["site-1"] = Judgement(verdict="noisy", reason="It comes first.")
        state.note("A note.")
