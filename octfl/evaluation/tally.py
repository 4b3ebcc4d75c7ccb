"""The sums from which all of a model's measures follow. Those of different patients add up, and so those of sites."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from octfl.common.text import fold
from octfl.data.class_map import ClassMap
from octfl.evaluation.calibration import CONFIDENCE_BINS, confidence_bins, confidence_sums
from octfl.evaluation.cases import Answers
from octfl.evaluation.intervals import MOMENTS, Terms, moments
from octfl.evaluation.ranking import bins_of, histogram, placements
from octfl.models.referral import Referral

ROC_STEPS = 100
REFERRAL = "referral"
Measure = tuple[str, int | str | None]
"""A measure's name, and what it is of: a class's or a bin's number, `REFERRAL`, or None for all cases."""


def measures(classes: int) -> list[Measure]:
    """Every measure, in the order of a tally's rows."""
    return [
        *((name, None) for name in ("accuracy", "accuracy_on_known_classes", "half_brier_score")),
        *((name, c) for c in range(classes) for name in ("sensitivity", "specificity", "auc")),
        *(("reliability", number) for number in range(CONFIDENCE_BINS)),
        *((name, REFERRAL) for name in ("sensitivity", "specificity", "auc", "ppv", "npv")),
    ]


@dataclass(frozen=True)
class Rubric:
    """What a model's answers are judged by.

    Attributes:
        classes: The names of the labels, and of the columns of the probabilities.
        known: Those that the model has, in its own order. It gives the others a probability of 0.
        class_map: Tells which of `classes` are coarse labels, for which any of their classes is right.
    """

    classes: list[str]
    known: list[str]
    referral: Referral | None = None
    class_map: ClassMap = field(default_factory=ClassMap)

    @cached_property
    def allowed(self) -> np.ndarray:
        """Shape (C, C). The answers that are right for each label."""
        folded = [fold(name) for name in self.classes]
        allowed = np.eye(len(folded), dtype=bool)
        for number, label in enumerate(self.classes):
            names = self.class_map.classes_of(label)
            if len(names) > 1:
                allowed[number] = np.isin(folded, [fold(name) for name in names])
        return allowed

    @property
    def coarse(self) -> np.ndarray:
        """Shape (C,). Marks the coarse labels."""
        return self.allowed.sum(axis=1) > 1

    @property
    def answerable(self) -> np.ndarray:
        """Shape (C,). Marks the labels for which the model has a right answer."""
        return self.allowed @ np.isin(self.classes, self.known)

    def widened(self, probabilities: np.ndarray) -> np.ndarray:
        """The model's probabilities, with a column for each of `classes`."""
        wide = np.zeros((len(probabilities), len(self.classes)))
        wide[:, [self.classes.index(name) for name in self.known]] = probabilities
        return wide

    def questions(self, answers: Answers) -> Iterator[tuple[int | str, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield each class, and then `REFERRAL`, with its scores and the masks of its positive and negative cases.

        Nobody has said whether a class that the model lacks needs referral, so its cases are on neither side. Nor are
        those with a coarse label that could be on both.
        """
        for c, members in enumerate(self.allowed):
            apart = ~(self.allowed @ members)
            yield c, answers.probabilities[:, members].sum(axis=1), answers.labels == c, apart[answers.labels]
        if self.referral:
            referable = np.isin(self.classes, self.referral.referable)
            others = np.isin(self.classes, self.known) & ~referable
            scores = self.referral.scores(answers.probabilities, self.classes)
            positive = ~(self.allowed @ ~referable)
            negative = ~(self.allowed @ ~others)
            yield REFERRAL, scores, positive[answers.labels], negative[answers.labels]


def histograms(answers: Answers, rubric: Rubric, first: np.ndarray | None = None) -> np.ndarray:
    """Shape (C + 2, 2, BINS). The histogram of each class, of referral if there is any, and of the top probability.

    Given the total of all sites' `first` ones, these are the second.
    """
    found = [
        histogram(bins_of(scores, None if first is None else first[number]), positive, negative)
        for number, (_, scores, positive, negative) in enumerate(rubric.questions(answers))
    ]
    if not rubric.referral:
        found.append(np.zeros_like(found[0]))
    exact = answers.select(~rubric.coarse[answers.labels])
    return np.stack([*found, histogram(confidence_bins(exact), exact.correct, ~exact.correct)])


def _terms(answers: Answers, rubric: Rubric, pooled: Sequence[np.ndarray]) -> dict[Measure, Terms]:
    """Calibration leaves out the coarse labels, which do not tell whether the likeliest class is the true one."""
    correct = rubric.allowed[answers.labels, answers.predictions]
    exact = ~rubric.coarse[answers.labels]
    everyone = np.ones_like(correct)
    one_hot = np.eye(len(rubric.classes))[answers.labels]
    terms: dict[Measure, Terms] = {
        ("accuracy", None): Terms(correct, everyone),
        ("accuracy_on_known_classes", None): Terms(correct, rubric.answerable[answers.labels]),
        ("half_brier_score", None): Terms(((answers.probabilities - one_hot) ** 2).sum(axis=1) / 2, exact),
    }
    bins = confidence_bins(answers)
    for number in range(CONFIDENCE_BINS):
        terms["reliability", number] = Terms(correct, exact & (bins == number))
    for number, (subject, scores, positive, negative) in enumerate(rubric.questions(answers)):
        if isinstance(subject, int):
            called = rubric.allowed[subject, answers.predictions]
        else:
            assert rubric.referral is not None
            called = scores >= rubric.referral.threshold
            terms["ppv", subject] = Terms(positive, called & (positive | negative))
            terms["npv", subject] = Terms(negative, ~called & (positive | negative))
        terms["sensitivity", subject] = Terms(called, positive)
        terms["specificity", subject] = Terms(~called, negative)
        ranks = placements(scores, positive, negative, [total[number] for total in pooled])
        terms["auc", subject] = Terms(ranks, positive, negative)
    return terms


def _moments(terms: dict[Measure, Terms], answers: Answers) -> np.ndarray:
    patients = np.unique(answers.patients, return_inverse=True)[1]
    names = measures(answers.probabilities.shape[1])
    return np.stack([moments(terms[name], patients) if name in terms else np.zeros(MOMENTS) for name in names])


def paired_moments(
    answers: Sequence[Answers], rubrics: Sequence[Rubric], pooled: Sequence[Sequence[np.ndarray]]
) -> np.ndarray:
    """The moments of one model's measures minus a second model's, on the same cases. Each argument has two items.

    A measure is left out if the models would have it over different cases, as they do a predictive value.
    """
    first, second = map(_terms, answers, rubrics, pooled)
    paired = {"accuracy", "half_brier_score", "sensitivity", "specificity", "auc"}
    referable = [set(rubric.referral.referable) if rubric.referral else None for rubric in rubrics]
    refer_alike = referable[0] == referable[1] and set(rubrics[0].known) == set(rubrics[1].known)
    differences = {
        (name, subject): terms.minus(second[name, subject])
        for (name, subject), terms in first.items()
        if name in paired and (refer_alike or subject != REFERRAL)
    }
    return _moments(differences, answers[0])


@dataclass(frozen=True)
class Tally:
    """A model's results on some cases, as sums.

    Attributes:
        moments: The `moments` of each of the `measures`.
        confusion: The numbers of cases, by label and prediction.
        patients: The number of patients in each class, and last in any.
        eyes: The number of cases that are whole volumes or eyes.
        confidence: The sum of the top probabilities in each bin of the reliability table.
        gap_products: What the variance of the calibration error follows from.
        roc: The referable cases, by the specificity at which they would just be referred.
    """

    moments: np.ndarray
    confusion: np.ndarray
    patients: np.ndarray
    eyes: np.ndarray
    confidence: np.ndarray
    gap_products: np.ndarray
    roc: np.ndarray

    @staticmethod
    def of(answers: Answers, rubric: Rubric, pooled: Sequence[np.ndarray] = (), least: int = 0) -> "Tally":
        """Sum up `answers`.

        Args:
            pooled: If the answers are one site's part of a total, both `histograms` of all of it.
            least: The fewest cases whose top probabilities may be summed in one bin.
        """
        exact = answers.select(~rubric.coarse[answers.labels])
        in_bins = np.bincount(confidence_bins(exact), minlength=CONFIDENCE_BINS)
        if pooled:
            in_bins = pooled[0][-1, :, :CONFIDENCE_BINS].sum(axis=0)
        confidence, gap_products = confidence_sums(exact, in_bins < least)
        terms = _terms(answers, rubric, pooled)
        persons = answers.patients if answers.persons is None else answers.persons
        in_class = [len(np.unique(persons[answers.labels == c])) for c in range(len(rubric.classes))]
        specificities = np.empty(0)
        if rubric.referral:
            ranked = terms["auc", REFERRAL]
            specificities = ranked.values[ranked.among]
        return Tally(
            moments=_moments(terms, answers),
            confusion=answers.confusion(),
            patients=np.array([*in_class, len(np.unique(persons))]),
            eyes=np.array(answers.eyes),
            confidence=confidence,
            gap_products=gap_products,
            roc=np.bincount((specificities * ROC_STEPS + 1e-9).astype(int), minlength=ROC_STEPS + 1),
        )

    @staticmethod
    def _shapes(classes: int) -> list[tuple[int, ...]]:
        rows = len(measures(classes))
        calibration = [(CONFIDENCE_BINS,), (CONFIDENCE_BINS + 1, CONFIDENCE_BINS + 1)]
        return [(rows, MOMENTS), (classes, classes), (classes + 1,), (), *calibration, (ROC_STEPS + 1,)]

    @staticmethod
    def size(classes: int) -> int:
        """The length of `as_vector`."""
        return sum(map(math.prod, Tally._shapes(classes)))

    def as_vector(self) -> np.ndarray:
        """All the sums in one array, to send."""
        return np.concatenate([getattr(self, part.name).ravel() for part in fields(self)], dtype=np.float64)

    @staticmethod
    def from_vector(vector: np.ndarray, classes: int) -> "Tally":
        """The tally that a vector, or a sum of vectors, stands for."""
        shapes = Tally._shapes(classes)
        parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return Tally(*(part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)))
