"""A private run of `concord-fast` at the coordinator, which sees nothing but noised sums."""

import numpy as np

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.data.cases import healthy_class
from octfl.federation.client.private_gate import Release, noise_sharers
from octfl.federation.evaluation import Model
from octfl.federation.method import State
from octfl.federation.privacy.accounting import sigma_for
from octfl.federation.server.exchange import Federation
from octfl.methods.common.vectors import unit
from octfl.methods.concord.fast import private_client as client
from octfl.methods.concord.fast import private_fit as fit
from octfl.methods.concord.fast.settings import FastSettings
from octfl.models.frozen import TRUNK
from octfl.models.heads import with_head
from octfl.models.saved import model_hash
from octfl.models.trunk_weights import trunk_weights

FEATURE = "noisy-gradient-descent"
_LEAST_SIGNAL = 200
"""The patients for each unit of σ below which the noise took much of the accuracy on real scans."""


def fit_privately(federation: Federation, settings: FastSettings, state: State) -> None:
    """Give `state` the model, and replace the sites' numbers of scans by their noised numbers of patients."""
    assert settings.privacy_budget
    healthy_class(federation.classes, settings.healthy_class)  # a slip must show before any budget is spent
    trunk = trunk_weights(settings.check_backbone, federation.weights_source(settings.check_weights))
    log.info("Private run: passing the scans through %s", settings.check_backbone)
    federation.ask_all(client.embed_patients, Model(weights=trunk))
    counts = {site: reply.sum.values[0] for site, reply in federation.ask_all(client.count_patients, Release()).items()}
    federation.samples |= {site: max(round(count), 0) for site, count in counts.items()}

    summed = federation.sum(client.sum_directions, Release())
    if settings.min_sites is None and (late := sorted(set(federation.sites) - summed.each.keys())):
        raise RunError(f"The run began without {', '.join(late)}, and its noise is sized so. Start a new run.")
    direction = unit(summed.total.sum.values)
    length = fit.typical_length(
        federation.sum(client.count_lengths, client.Centring(direction=direction)).total.sum.values
    )
    federation.ask_all(client.scale_features, client.Scaling(direction=direction, length=length))

    def gradient(number: int, coefficients: np.ndarray) -> np.ndarray:
        request = client.Descent(number=number, coefficients=coefficients)
        return federation.sum(client.sum_gradients, request).total.sum.values

    sharers = noise_sharers(settings, len(federation.sites), masked=federation.masked)
    sigma = sigma_for(*settings.privacy_budget) * (len(summed.each) / sharers) ** 0.5
    patients = max(sum(counts[site] for site in summed.each), 1)
    coefficients = fit.descend(gradient, (len(federation.classes), len(direction) + 1), patients, sigma)
    head = fit.head_tensors(direction, length, coefficients)
    state.weights = with_head({TRUNK + name: array for name, array in trunk.items()}, head)
    federation.ask_all(
        client.check_against_model, client.Finished(coefficients=coefficients, model=model_hash(state.weights))
    )

    if sharers == 1 and len(summed.each) > 1:
        state.note("Without secure aggregation each site added the whole noise, which costs accuracy.")
    if patients / sigma < _LEAST_SIGNAL:
        state.note("The sites have few patients for this 'epsilon', so the noise may have cost much of the accuracy.")
