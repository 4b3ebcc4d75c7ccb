"""A private run of `concord-fast` at the coordinator, which sees nothing but noised sums."""

import numpy as np

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.data.cases import healthy_class
from octfl.federation.method import State
from octfl.federation.privacy.accounting import sigma_for
from octfl.federation.privacy.private_gate import NoisedRequest, noise_sharers
from octfl.federation.server.federation import Federation
from octfl.methods.common.vectors import unit
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.concord.private import client, descent
from octfl.methods.label_check.features import load_trunk
from octfl.models.frozen import frozen_model_weights
from octfl.models.heads import LogisticHead
from octfl.models.saved import model_hash

_LEAST_PATIENTS_PER_SIGMA = 200
"""Below this ratio, the noise took much of the accuracy on real scans."""


def fit_privately(federation: Federation, settings: FastSettings, state: State) -> None:
    """Give `state` the model, and replace the sites' numbers of scans by their noised numbers of patients."""
    assert settings.privacy_budget
    healthy_class(federation.classes, settings.healthy_class)  # a wrong name fails before any budget is spent
    trunk = load_trunk(federation, settings)
    log.info("Private run: passing the scans through %s", settings.check_backbone)
    federation.ask_all(client.embed_patients, trunk)
    counts = {
        site: reply.sum.values[0] for site, reply in federation.ask_all(client.count_patients, NoisedRequest()).items()
    }
    federation.roster.samples |= {site: max(round(count), 0) for site, count in counts.items()}

    directions = federation.sum(client.sum_directions, NoisedRequest())
    sites = list(directions.each)
    absent = sorted(set(federation.sites) - set(sites))
    if absent and settings.min_sites is None:
        raise RunError(f"The run began without {', '.join(absent)}, and its noise is sized so. Start a new run.")
    direction = unit(directions.total.sum.values)
    lengths = federation.sum(client.count_lengths, client.Centring(direction=direction))
    length = descent.typical_length(lengths.total.sum.values)
    federation.ask_all(client.scale_features, client.Scaling(direction=direction, length=length))

    def gradient(number: int, coefficients: np.ndarray) -> np.ndarray:
        request = client.Descent(number=number, coefficients=coefficients)
        return federation.sum(client.sum_gradients, request).total.sum.values

    sharers = noise_sharers(settings, len(federation.sites), masked=federation.masked)
    sigma = sigma_for(*settings.privacy_budget) * (len(sites) / sharers) ** 0.5
    patients = max(sum(counts[site] for site in sites), 1)
    coefficients = descent.descend(gradient, (len(federation.classes), len(direction) + 1), patients, sigma)
    state.weights = frozen_model_weights(trunk.weights, descent.head_tensors(direction, length, coefficients))
    state.head_kind = LogisticHead.kind
    finished = client.Finished(coefficients=coefficients, model=model_hash(state.weights))
    federation.ask_all(client.check_against_model, finished)

    if sharers == 1 and len(sites) > 1:
        state.note("Each site added the whole noise, which costs accuracy. Three or more sites under masks share it.")
    if patients / sigma < _LEAST_PATIENTS_PER_SIGMA:
        state.note("The sites have few patients for this 'epsilon', so the noise may have cost much of the accuracy.")
