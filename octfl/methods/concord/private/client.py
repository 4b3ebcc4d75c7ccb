"""The site's steps in a private run. What they return is exact; the private gate adds the noise."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from scipy.special import softmax

from octfl.audit.proposal import NO_LABEL, Proposal
from octfl.data.cases import healthy_class
from octfl.federation.client.site import Site
from octfl.federation.privacy.private_gate import Noised, NoisedRequest, private_step
from octfl.federation.protocol.messages import Model, Sha256
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.protocol.statistics import Aggregate, PerSite, Shape
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.concord.private import descent
from octfl.methods.label_check.cases import Cases
from octfl.models.volume_rule import by_case

_REASON = "The model of a private run gives it another class."


@dataclass
class _PrivateFit:
    """A site's state in a private run, over the N scans that take part.

    Attributes:
        numbers: Their places among all of the site's scans.
        patients: Each one's patient, by id alone. Merging patients who share a picture would let one patient change
            another's weight.
        labels: The source labels, with people's decisions.
        features: The trunk's raw features.
        x: The model's inputs, from `scale_features` on.
    """

    numbers: np.ndarray
    patients: np.ndarray
    labels: np.ndarray
    features: np.ndarray
    x: np.ndarray = field(init=False)


class Centring(NoisedRequest):
    """The mean direction of the features, (D,)."""

    direction: np.ndarray


class Scaling(Record):
    """The mean direction, and the typical length of the features without their component along it."""

    direction: np.ndarray
    length: float


class Descent(NoisedRequest):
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

    sum: Annotated[Aggregate, Shape(descent.BINS)]


class Gradients(Noised):
    """The sum of the patients' gradients."""

    sum: Annotated[Aggregate, Shape("classes", "check_inputs")]


def _uncounted(values: np.ndarray) -> Aggregate:
    """Wrap a sum without its count of scans, which no noise would protect."""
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
    site.set_working(_PrivateFit(numbers, patients, site.labels.given[numbers], features))
    return Empty()


@private_step(descent.SHARES["patients"])
def count_patients(site: Site[FastSettings], request: NoisedRequest) -> Patients:
    """Count the patients who take part."""
    return Patients(sum=_uncounted(descent.patient_count(site.working(_PrivateFit).patients)))


@private_step(descent.SHARES["direction"])
def sum_directions(site: Site[FastSettings], request: NoisedRequest) -> Directions:
    """Sum the directions of the patients' features."""
    fit = site.working(_PrivateFit)
    return Directions(sum=_uncounted(descent.direction_sum(fit.patients, fit.features)))


@private_step(descent.SHARES["lengths"])
def count_lengths(site: Site[FastSettings], request: Centring) -> Lengths:
    """Count the patients by the length of their centred features."""
    fit = site.working(_PrivateFit)
    return Lengths(sum=_uncounted(descent.length_histogram(fit.patients, fit.features, request.direction)))


@private_step()
def scale_features(site: Site[FastSettings], request: Scaling) -> Empty:
    """Turn the features into the model's inputs."""
    fit = site.working(_PrivateFit)
    fit.x = descent.inputs(fit.features, request.direction, request.length)
    return Empty()


@private_step(descent.SHARES["gradient"], times=descent.STEPS)
def sum_gradients(site: Site[FastSettings], request: Descent) -> Gradients:
    """Sum the patients' gradients, on the source labels and people's decisions."""
    fit = site.working(_PrivateFit)
    return Gradients(sum=_uncounted(descent.gradient_sum(fit.patients, fit.x, fit.labels, request.coefficients)))


@private_step()
def check_against_model(site: Site[FastSettings], request: Finished) -> Empty:
    """Propose the model's class wherever it is sure that the label is wrong. Only a person can apply that.

    Nothing about the proposals leaves the site. A whole volume or eye gets one answer, since a diseased one has slices
    that look healthy.
    """
    fit = site.working(_PrivateFit)
    numbers = fit.numbers
    healthy = healthy_class(site.settings.classes or [], site.settings.healthy_class)
    cases = Cases(site.labels.cases[numbers], fit.labels, healthy)
    logits = np.nan_to_num(fit.x @ request.coefficients.T)
    probabilities = by_case(softmax(logits, axis=1), cases.volumes, cases.rule(np.zeros(site.classes), None))
    predicted = probabilities.argmax(axis=1)

    labels = site.labels.given.copy()
    confidence = np.full(len(labels), np.nan)
    confidence[numbers] = probabilities.max(axis=1)
    labels[numbers] = np.where(confidence[numbers] >= site.settings.min_confidence, predicted, fit.labels)
    drivers = np.arange(len(labels))
    drivers[numbers] = numbers[cases.drivers(logits, predicted[cases.first_scan])]
    site.labels.propose(
        Proposal(labels, _REASON, {"confidence": confidence}, request.model, binding=False, drivers=drivers)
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
