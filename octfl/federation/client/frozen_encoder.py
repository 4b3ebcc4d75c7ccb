"""The steps by which a site comes to train on a frozen trunk's features, in place of its images."""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np

from octfl.federation.client.patients import patients_in
from octfl.federation.client.scoring import EncoderStatus
from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import FrozenEncoder
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, Shape
from octfl.federation.settings import TrainingSettings
from octfl.federation.step import Step, SummedStep, also_without_labels
from octfl.models.frozen import FROZEN, with_encoder
from octfl.models.weights import Weights
from octfl.training.embedding import View
from octfl.training.features import Features

_ENCODER_KEY = "frozen encoder"
_SCANS_AT_ONCE = 4096


class FeatureOffer(Record):
    """A frozen encoder, with its trunk's weights only if the site has said that it needs them."""

    encoder: FrozenEncoder
    weights: dict[str, np.ndarray] = {}


class FeatureSums(Record):
    """The scans' total weight, and the weighted sums of their features and of the squares."""

    weight: Annotated[Aggregate | None, Shape(1)]
    powers: Annotated[Aggregate | None, Shape(2, "trunk_features")]


def _use_features(site: Site[TrainingSettings], encoder: FrozenEncoder) -> bool:
    """Replace the site's images by their features. False if that needs the trunk, which the site does not hold."""
    settings = site.settings
    trunk = settings.backbone.removeprefix(FROZEN)
    views = [None, *(View(tuple(names), number) for number, names in enumerate(settings.view_augmentations()))]
    if not site.embed.has_features(trunk, encoder.sha256, views):
        return False
    if not site.embed_held_back.has_features(trunk, encoder.sha256, [None], exact=True):
        return False
    training = [site.embed.rows(trunk, encoder.sha256, view) for view in views]
    held_back = [site.embed_held_back.rows(trunk, encoder.sha256, exact=True)]  # as prediction computes them
    site.images = Features(training, encoder.mean, encoder.scale, site.compute.device)
    site.held_back = replace(site.images, views=held_back)
    return True


def restore_features(site: Site[Any]) -> None:
    """Go back to the features of the encoder that the site was given, if it has restarted since."""
    if not isinstance(site.images, Features):
        encoder = site.recall(_ENCODER_KEY, FrozenEncoder)
        if encoder:
            _use_features(site, encoder)


def whole_model(site: Site[Any], weights: Weights) -> Weights:
    """The weights of a model that takes images: `weights`, with the run's frozen encoder if it has one."""
    encoder = site.recall(_ENCODER_KEY, FrozenEncoder)
    if encoder is None:
        return weights
    return with_encoder(site.embed.trunks[encoder.sha256], encoder.mean, encoder.scale, weights)


@also_without_labels
@Step
def hold_features(site: Site[TrainingSettings], request: FeatureOffer) -> EncoderStatus:
    """Train on the encoder's features from now on, or say that the site needs its trunk.

    It does if its cache lacks some features, or if it is to keep a personal model.
    """
    if request.weights:
        site.embed.keep_trunk(request.weights)
    if site.settings.mahalanobis_head and request.encoder.sha256 not in site.embed.trunks:
        return EncoderStatus(held=False)
    site.remember(_ENCODER_KEY, request.encoder)
    return EncoderStatus(held=_use_features(site, request.encoder))


@also_without_labels
@SummedStep
def sum_features(site: Site[TrainingSettings], request: Empty) -> FeatureSums:
    """Report the sums from which the features' mean and scale are pooled.

    Each patient has a random weight. With equal ones, these sums less the label check's would be those of the few
    patients whom the check leaves out.
    """
    assert isinstance(site.images, Features)
    features = site.images.views[0]
    scans = np.flatnonzero(~site.labels.excluded)
    groups = site.groups[scans]
    patient_weights = site.rng("feature sums").uniform(0.5, 1.5, groups.max() + 1)
    weights = patient_weights[groups] / np.bincount(groups)[groups]
    powers = np.zeros((2, features.array.shape[1]))
    for start in range(0, len(scans), _SCANS_AT_ONCE):
        part = slice(start, start + _SCANS_AT_ONCE)
        values = features[scans[part]].astype(np.float64)
        powers += [weights[part] @ values, weights[part] @ values**2]
    patients = patients_in(groups)
    return FeatureSums(
        weight=Aggregate(count=len(scans), values=weights.sum(keepdims=True), patients=patients),
        powers=Aggregate(count=len(scans), values=powers, patients=patients),
    )


STEPS = (hold_features, sum_features)
