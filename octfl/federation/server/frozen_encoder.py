"""The frozen encoder of a run that trains small layers. No checkpoint holds its trunk, and no round sends it."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from octfl.common.errors import InputError, RunError
from octfl.federation.client.frozen_encoder import FeatureOffer, hold_features, sum_features
from octfl.federation.protocol.messages import FrozenEncoder
from octfl.federation.protocol.records import Empty
from octfl.federation.server.federation import Federation
from octfl.federation.settings import TrainingSettings
from octfl.models.continuing import earlier_model, load_for_training
from octfl.models.frozen import FROZEN, split_trunk, with_encoder
from octfl.models.saved import model_hash
from octfl.models.trunk_weights import trunk_weights
from octfl.models.weights import Weights, weights_of
from octfl.training.embedding import features_of
from octfl.training.features import Features

_VARIANCE_FLOOR = 1e-3
"""As a share of the median variance. It keeps a nearly constant feature from being blown up."""


@lru_cache(maxsize=1)
def _published_trunk(name: str) -> tuple[Weights, str]:
    """A trunk's published weights and their hash, which all the runs of a grid share."""
    weights = trunk_weights(name, "imagenet", settings=("backbone", "weights"))
    return weights, model_hash(weights)


class SharedEncoder:
    """The trunk, and the mean and scale of its features over all sites.

    Attributes:
        description: What a checkpoint keeps of the encoder, and what a site is told.
    """

    def __init__(self, federation: Federation, settings: TrainingSettings, stored: FrozenEncoder | None) -> None:
        """Load the trunk that the settings name. A run that resumes gives the description that it `stored`."""
        self._federation = federation
        self._name = settings.backbone.removeprefix(FROZEN)
        self._holders: set[str] = set()
        width = settings.dimensions()["trunk_features"]
        standardisation = {"mean": np.zeros(width, np.float32), "scale": np.ones(width, np.float32)}
        source = federation.weights_source(settings.weights)
        folder = earlier_model(source)
        if folder:  # its layers only make sense with its own mean and scale
            self._trunk, rest = split_trunk(weights_of(load_for_training(folder, settings.backbone).network))
            standardisation = {name: rest[name] for name in standardisation}
            sha256 = model_hash(self._trunk)
        elif isinstance(source, Path) or source == "none":
            self._trunk = trunk_weights(self._name, source, settings=("backbone", "weights"))
            sha256 = model_hash(self._trunk)
        else:
            self._trunk, sha256 = _published_trunk(self._name)
        if stored and stored.sha256 != sha256:
            raise InputError(f"The weights in {source} have changed since the run began. Restore them to resume it.")
        self._is_standardised = bool(stored or folder)
        self.description = stored or FrozenEncoder(sha256=sha256, **standardisation)

    def supply(self, sites: Sequence[str], restarted: Sequence[str] = ()) -> None:
        """See that `sites` have their features. The first call of a new run also pools the mean and scale."""
        self._holders -= {*restarted, *self._federation.roster.missed_before}
        self._offer([site for site in sites if site not in self._holders])
        if not self._is_standardised:
            self._standardise(sites)
            self._offer(sites)

    def _offer(self, sites: Sequence[str]) -> None:
        ask = self._federation.ask
        replies = ask(hold_features, dict.fromkeys(sites, FeatureOffer(encoder=self.description)))
        lacking = [site for site, reply in replies.items() if not reply.held]
        with_trunk = FeatureOffer(encoder=self.description, weights=self._trunk)
        replies |= ask(hold_features, dict.fromkeys(lacking, with_trunk))
        self._holders |= {site for site, reply in replies.items() if reply.held}

    def _standardise(self, sites: Sequence[str]) -> None:
        total = self._federation.sum(sum_features, Empty(), sites).total
        if not (total.weight and total.powers and total.weight.values[0] > 0):
            raise RunError("No site has 'min_class_count' patients, so none can report its features. Add patients.")
        mean, mean_square = total.powers.values / total.weight.values[0]
        variance = np.maximum(mean_square - mean**2, 0)
        scale = np.sqrt(variance + _VARIANCE_FLOOR * np.median(variance) + 1e-12)
        self.description = FrozenEncoder(
            sha256=self.description.sha256, mean=mean.astype(np.float32), scale=scale.astype(np.float32)
        )
        self._is_standardised = True

    @property
    def trunk(self) -> Weights:
        """The trunk's weights."""
        return self._trunk

    def whole_model(self, weights: Weights) -> Weights:
        """The weights of the model that takes images, from those of its layers and head."""
        return with_encoder(self._trunk, self.description.mean, self.description.scale, weights)

    def features(self, bands: np.ndarray) -> Features:
        """The features of some images of the coordinator's own, (N, H, W) in uint8, which are not cached."""
        compute = self._federation.compute
        rows = features_of(self._name, self._trunk, bands, compute)
        return Features([rows], self.description.mean, self.description.scale, compute.device)
