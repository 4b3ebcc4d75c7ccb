"""The coordinator's search for the classifier that explains all sites' labels best.

Each pass calibrates the classifier, has the sites fit their noise models under it, and refits it to their new targets.
"""

from dataclasses import dataclass

import numpy as np

from octfl.methods.label_check import client
from octfl.methods.label_check.case_calibration import calibrate_cases, next_calibration
from octfl.methods.label_check.messages import Believe, Classifier, Classifiers, Conclusion, StartFit, Starts
from octfl.methods.label_check.renaming import best_renaming, renamings
from octfl.methods.ridge.calibration import initial_matrix
from octfl.methods.ridge.cohort import Cohort
from octfl.methods.ridge.histograms import BINS
from octfl.methods.ridge.messages import array_of, rows_by_class, sealed
from octfl.methods.ridge.server import next_matrix

_PASSES: tuple[Believe, ...] = ("anchors",) * 3 + ("trusted",) * 9 + ("unflagged",) * 2
"""Whose labels each pass takes as right."""
_RENAME_AFTER_PASSES = (3, 5)
_CHOOSE_AFTER_PASS = 6
_FIRST_NEWTON_STEPS = 4
_CANDIDATE_ANCHORS = 3
_EVERY_SITE = (-1, BINS)
_TRUSTED_SITES_ONLY = (BINS, BINS)


@dataclass(frozen=True)
class SearchResult:
    """The best start. `trusted_outvoted` says that a renaming would blame fewer sites, were none of them trusted."""

    conclusion: Conclusion
    trusted_outvoted: bool


def anchor_ranges(separations: np.ndarray, any_trusted: bool) -> list[tuple[int, int]]:
    """Choose each start's anchors, as a range of bins in the histogram of the sites' class separations.

    They are every site, each of the three best separated sites alone, those three together, and the trusted sites.
    """
    bins_of_sites = np.repeat(np.arange(BINS), separations.round().astype(int))
    best = bins_of_sites[::-1][:_CANDIDATE_ANCHORS].tolist()
    ranges = [_EVERY_SITE, *((number, number) for number in best)]
    if best:
        ranges.append((best[-1], BINS))
    if any_trusted:
        ranges.append(_TRUSTED_SITES_ONLY)
    return list(dict.fromkeys(ranges))


def _classifier(start: int, fit: StartFit, matrix: np.ndarray) -> Classifier:
    """The classifier for the class sums in the total `fit`."""
    assert fit.votes
    classes = len(matrix)
    return Classifier(
        start=start,
        sums=sealed(fit.sums),
        weights=rows_by_class(fit.weights)[:, 0],
        scale=np.ones(classes),
        renaming=list(range(classes)),
        candidate=best_renaming(fit.votes.rows).tolist(),
        matrix=matrix,
        believe="trusted",
    )


class Search:
    """One search, over the sites of one ridge fit."""

    def __init__(self, cohort: Cohort, *, calibrates_cases: bool) -> None:
        self._cohort = cohort
        self._calibrates_cases = calibrates_cases

    def _begin(self, request: Starts) -> list[Classifier]:
        """The first classifier of each start. Every class is scaled to the weight that it has in start 0."""
        fits = self._cohort.sum(client.begin_starts, request, len(request.anchors)).total.starts
        matrix = initial_matrix(len(request.judged_classes))
        classifiers = [_classifier(number, fit, matrix) for number, fit in enumerate(fits)]
        for classifier in classifiers:
            classifier.scale = (classifiers[0].class_weights() + 1e-9) / (classifier.class_weights() + 1e-9)
        return classifiers

    def _calibrate(self, classifiers: list[Classifier], steps: int) -> None:
        """Take some Newton steps on each classifier's calibration of slices, and then on that of cases."""
        for _ in range(steps):
            total = self._cohort.sum(client.calibrate_scores, Classifiers(starts=classifiers), len(classifiers)).total
            for classifier, derivatives in zip(classifiers, total.starts, strict=True):
                classifier.matrix = next_matrix(classifier.matrix, derivatives)
        for _ in range(steps):
            if self._calibrates_cases:
                self._calibrate_cases(classifiers)

    def _calibrate_cases(self, classifiers: list[Classifier]) -> None:
        total = self._cohort.sum(calibrate_cases, Classifiers(starts=classifiers), len(classifiers)).total
        cases = max(derivatives.rows.count if derivatives.rows else 0 for derivatives in total.starts)
        for classifier, derivatives in zip(classifiers, total.starts, strict=True):
            classifier.case_calibration = next_calibration(classifier.case_calibration, derivatives, cases)
        self._calibrates_cases = classifiers[0].case_calibration is not None  # else the cases are too few

    def _blamed_sites(self, fit: StartFit) -> np.ndarray:
        """For each renaming, the number of sites that it blames. A trusted site outweighs all the others."""
        return array_of(fit.blamed) + len(self._cohort.sites) * array_of(fit.contradicted)

    def _next_classifier(self, previous: Classifier, fit: StartFit, rename: bool) -> Classifier:
        """A start's next classifier. It is renamed so as to blame the fewest sites, and then the fewest labels."""
        classifier = _classifier(previous.start, fit, previous.matrix)
        classifier.case_calibration = previous.case_calibration
        if not rename:
            return classifier
        best = np.lexsort((array_of(fit.wrong), self._blamed_sites(fit)))[0]
        renaming = renamings(previous.candidate)[best]
        classifier.renaming = renaming.tolist()
        classifier.matrix = previous.matrix[np.ix_(renaming, renaming)]
        classifier.candidate = list(range(len(renaming)))
        if previous.case_calibration is not None:
            sharpness, by_class = np.split(previous.case_calibration, [2])
            classifier.case_calibration = np.concatenate([sharpness, by_class[renaming]])
        return classifier

    def run(self, starts: Starts) -> SearchResult:
        """Follow all starts for some passes, and then only the one with the highest score."""
        classifiers = self._begin(starts)
        for number, believe in enumerate(_PASSES):
            for classifier in classifiers:
                # Every site is an anchor of start 0, so believing its anchors would never change a target.
                classifier.believe = "trusted" if classifier.start == 0 and believe == "anchors" else believe
            self._calibrate(classifiers, _FIRST_NEWTON_STEPS if number == 0 else 1)
            total = self._cohort.sum(client.fit_noise_models, Classifiers(starts=classifiers), len(classifiers)).total
            fitted = list(zip(classifiers, total.starts, strict=True))
            if number == _CHOOSE_AFTER_PASS:
                fitted = [max(fitted, key=lambda pair: pair[1].score)]
            rename = number in _RENAME_AFTER_PASSES
            classifiers = [self._next_classifier(previous, fit, rename) for previous, fit in fitted]
        self._calibrate(classifiers, 1)

        (chosen,) = classifiers
        ((previous, fit),) = fitted
        chosen.candidate = previous.candidate  # the rivals are numbered among the renamings of the last pass
        blamed = self._blamed_sites(fit)
        rivals = np.flatnonzero(blamed <= blamed[0]).tolist()
        ignoring_trust = array_of(fit.blamed)
        return SearchResult(Conclusion(classifier=chosen, rivals=rivals), ignoring_trust.min() < ignoring_trust[0])
