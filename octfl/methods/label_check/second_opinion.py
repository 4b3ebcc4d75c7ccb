"""What a classifier of the other sites alone says of a site's labels, and of their corrections.

The classifier of all sites is no witness. It learns a site's own use of the names if the site has a scanner of its
own or most of the scans, and where two camps of one size swap a pair, their sums cancel.
"""

import numpy as np

from octfl.methods.label_check.classes import class_moments, pairwise_auc
from octfl.methods.label_check.messages import Classifier
from octfl.methods.label_check.site_check import SiteCheck
from octfl.methods.ridge.messages import opened

_FEWEST_OF_A_CLASS = 5
_STANDARD_ERRORS = 3
_UNSUPPORTED_BELOW_AUC = 0.6
_AUC_LIMITS = (0.2, 0.35)
"""A pair is reversed below the first AUC. With enough patients to rule out chance, the limit rises to the second."""


def reversed_below_auc(patients: np.ndarray) -> np.ndarray:
    """The AUC under which each pair of classes counts as reversed, (C, C), from the classes' numbers of patients."""
    pairs = np.maximum(np.outer(patients, patients), 1)
    standard_error = np.sqrt((np.add.outer(patients, patients) + 1) / (12 * pairs))  # Mann and Whitney's, by chance
    return np.clip(0.5 - _STANDARD_ERRORS * standard_error, *_AUC_LIMITS)


class SecondOpinion:
    """The other sites' classifier, applied to a site's N scans. A labelling gives each scan's classes, (N, C)."""

    def __init__(self, check: SiteCheck, classifier: Classifier) -> None:
        self._weights = check.scans.weights[:, None]
        self._known = classifier.class_weights - check.summed.class_weights >= _FEWEST_OF_A_CLASS
        self._scores = np.zeros_like(check.recorded)
        if self._known.any():
            self._scores = check.fit.scores_by_the_others(opened(classifier.sums), check.summed)

    def _patients(self, labelling: np.ndarray) -> np.ndarray:
        return (labelling * self._weights**2).sum(axis=0)

    def _auc(self, labelling: np.ndarray) -> np.ndarray:
        """The `pairwise_auc`, with NaN for a class that has too few patients here or elsewhere."""
        usable = (self._patients(labelling) >= _FEWEST_OF_A_CLASS) & self._known
        auc = pairwise_auc(class_moments(self._scores, labelling * self._weights))
        return np.where(np.outer(usable, usable), auc, np.nan)

    def reversed_classes(self, labelling: np.ndarray) -> np.ndarray:
        """The classes of any pair that it ranks the wrong way round, (C,)."""
        reversed_pairs = self._auc(labelling) < reversed_below_auc(self._patients(labelling))
        return reversed_pairs.sum(axis=1) > 0

    def doubts_corrections(self, corrected: np.ndarray, table: np.ndarray) -> bool:
        """Whether most changes in the `table` of labels by class are between classes that it then cannot separate."""
        changes = table - np.diag(np.diag(table))
        return bool(changes[self._auc(corrected) < _UNSUPPORTED_BELOW_AUC].sum() > changes.sum() / 2)
