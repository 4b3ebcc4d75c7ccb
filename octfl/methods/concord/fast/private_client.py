"""The site's steps in a private run. What they return is exact; the private gate adds the noise."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.audit.store import NO_LABEL, Proposal
from octfl.data.cases import healthy_class
from octfl.federation.client.private_gate import Noised, Release, private_step
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import Aggregate, PerSite, Shape
from octfl.federation.protocol.messages import Sha256
from octfl.federation.protocol.records import Empty, Record
from octfl.methods.concord.fast import private_fit as fit
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.label_check.cases import Cases
from octfl.models.volume_rule import VolumeRule, by_case

_KEY = "private run"


@dataclass
class _Local:
    """The scans that take part, and their features and then inputs.

    Patients go by id alone. To join those who share a picture would let one patient change another's weight.
    """

    numbers: np.ndarray
    patients: np.ndarray
    labels: np.ndarray
    features: np.ndarray
    x: np.ndarray = field(init=False)


class Centring(Release):
    """The mean direction of the features, (D,)."""

    direction: np.ndarray


class Scaling(Record):
    """That direction, and the typical length of what is left."""

    direction: np.ndarray
    length: float


class Descent(Release):
    """The coefficients so far, (C, D + 1)."""

    coefficients: np.ndarray


class Finished(Record):
    """The final coefficients, and the hash of the whole model."""

    coefficients: np.ndarray
    model: Sha256


class Patients(Noised):
    """The site's number of patients. It travels in the clear, and so with the whole noise."""

    sum: Annotated[Aggregate, Shape(1), PerSite]


class Directions(Noised):
    """The sum of the patients' directions."""

    sum: Annotated[Aggregate, Shape("check_features")]


class Lengths(Noised):
    """The histogram of the centred features' lengths."""

    sum: Annotated[Aggregate, Shape(fit.BINS)]


class Gradients(Noised):
    """The sum of the patients' gradients."""

    sum: Annotated[Aggregate, Shape("classes", "check_inputs")]


def _uncounted(values: np.ndarray) -> Aggregate:
    return Aggregate(count=0, values=values)


@private_step()
def embed_patients(site: Site[FastSettings], request: Model) -> Empty:
    """Pass the scans that have a label and a patient id through the trunk. There may be none."""
    ids = np.array([scan.patient or "" for scan in site.embed.scans])
    numbers = np.flatnonzero((site.labels.given != NO_LABEL) & (ids != ""))
    features = np.zeros((0, site.settings.dimensions()["check_features"]), np.float16)
    if len(numbers):
        features = site.embed(site.settings.check_backbone, request.weights, numbers, lenient=True)
    patients = np.unique(ids[numbers], return_inverse=True)[1]
    site.scratch[_KEY] = _Local(numbers, patients, site.labels.given[numbers], features)
    return Empty()


@private_step(fit.SHARES["patients"])
def count_patients(site: Site[FastSettings], request: Release) -> Patients:
    """Count the patients who take part."""
    return Patients(sum=_uncounted(fit.patient_count(site.scratch[_KEY].patients)))


@private_step(fit.SHARES["direction"])
def sum_directions(site: Site[FastSettings], request: Release) -> Directions:
    """Sum the directions of the patients' features."""
    local: _Local = site.scratch[_KEY]
    return Directions(sum=_uncounted(fit.direction_sum(local.patients, local.features)))


@private_step(fit.SHARES["lengths"])
def count_lengths(site: Site[FastSettings], request: Centring) -> Lengths:
    """Count the patients by the length of their centred features."""
    local: _Local = site.scratch[_KEY]
    return Lengths(sum=_uncounted(fit.length_histogram(local.patients, local.features, request.direction)))


@private_step()
def scale_features(site: Site[FastSettings], request: Scaling) -> Empty:
    """Turn the features into the model's inputs."""
    local: _Local = site.scratch[_KEY]
    local.x = fit.inputs(local.features, request.direction, request.length)
    return Empty()


@private_step(fit.SHARES["gradient"], times=fit.STEPS)
def sum_gradients(site: Site[FastSettings], request: Descent) -> Gradients:
    """Sum the patients' gradients, on the source labels and people's decisions."""
    local: _Local = site.scratch[_KEY]
    return Gradients(sum=_uncounted(fit.gradient_sum(local.patients, local.x, local.labels, request.coefficients)))


@private_step()
def check_against_model(site: Site[FastSettings], request: Finished) -> Empty:
    """Propose the model's class wherever it is sure of another. No policy applies that, and no word of it leaves.

    A whole volume or eye gets one answer, since a diseased one has slices that look healthy.
    """
    local: _Local = site.scratch[_KEY]
    numbers, labels, settings = local.numbers, site.labels.given.copy(), site.settings
    healthy = healthy_class(settings.classes or [], settings.healthy_class)
    cases = Cases(site.labels.cases[numbers], local.labels, healthy)
    looks = np.nan_to_num(local.x @ request.coefficients.T)
    rule = None if healthy is None else VolumeRule.of(healthy, np.zeros(site.classes))
    p = by_case(softmax(looks, axis=1), cases.members, rule)
    confidence, drivers = np.full(len(labels), np.nan), np.arange(len(labels))
    confidence[numbers], drivers[numbers] = p.max(axis=1), numbers[cases.drivers(looks, p.argmax(axis=1)[cases.first])]
    labels[numbers] = np.where(confidence[numbers] >= settings.min_confidence, p.argmax(axis=1), local.labels)
    reason = "The model of a private run gives it another class."
    site.labels.propose(
        Proposal(labels, reason, {"confidence": confidence}, request.model, binding=False, drivers=drivers)
    )
    return Empty()


STEPS = (
    embed_patients,
    count_patients,
    sum_directions,
    count_lengths,
    scale_features,
    sum_gradients,
    check_against_model,
)
