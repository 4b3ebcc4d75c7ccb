"""The ridge fit on the frozen trunk's features, which the label check and `concord-fast` share."""

from dataclasses import replace

import numpy as np

from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Model, Sha256
from octfl.federation.protocol.statistics import SizedRequest
from octfl.federation.server.federation import Federation
from octfl.federation.server.site_scores import supply_trunk
from octfl.federation.step import MaskedStep
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.ridge import client as ridge_client
from octfl.methods.ridge.messages import PatientCounts, PowerSums
from octfl.methods.ridge.scans import FitScans
from octfl.methods.ridge.server import FeatureSource, FederatedRidge
from octfl.methods.ridge.site_fit import SiteFit
from octfl.models.trunk_weights import trunk_weights


def _labelled_scans(site: Site[CheckSettings]) -> FitScans:
    numbers = np.flatnonzero(site.labels.allowed.any(axis=1))
    return FitScans.labelled(site, numbers, site.labels.allowed[numbers])


class HeldTrunk(Model):
    """The hash of a trunk that the site holds already, in place of its weights."""

    sha256: Sha256


@MaskedStep
def embed_scans(site: Site[CheckSettings], request: HeldTrunk) -> PatientCounts:
    """Pass the labelled scans through the frozen trunk, and count their patients."""
    scans = _labelled_scans(site)
    features = site.embed(site.settings.check_backbone, site.embed.trunks[request.sha256], scans.numbers)
    fit = SiteFit(scans, features)
    return ridge_client.begin_fit(site, fit, site.labels.allowed[scans.numbers])


@MaskedStep
def sum_powers(site: Site[CheckSettings], request: SizedRequest) -> PowerSums:
    """Report the sums that standardise the features, over the scans that the census admits."""
    fit = site.working(SiteFit)
    fit.scans = _labelled_scans(site)
    return fit.power_sums()


STEPS = (embed_scans, sum_powers, *ridge_client.STEPS)
_TRUNK_FEATURES = FeatureSource(embed_scans, sum_powers, "check_inputs")


def load_trunk(federation: Federation, settings: CheckSettings) -> Model:
    """The weights of the frozen trunk that the settings name."""
    return Model(weights=trunk_weights(settings.check_backbone, federation.weights_source(settings.check_weights)))


def begin_trunk_fit(federation: Federation, settings: CheckSettings) -> FederatedRidge:
    """Have the sites pass their scans through the trunk, and pool the features' moments."""
    trunk = load_trunk(federation, settings)
    held = HeldTrunk(weights={}, sha256=supply_trunk(federation, trunk.weights))
    return replace(FederatedRidge.begin(federation, _TRUNK_FEATURES, held), encoder=trunk)
