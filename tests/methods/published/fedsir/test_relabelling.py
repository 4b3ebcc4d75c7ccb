import numpy as np
import pytest

from octfl.audit.proposal import NO_LABEL
from octfl.methods.published.fedsir.relabelling import relabel
from octfl.methods.published.fedsir.spectral import Subspace
from tests.methods.published.fedsir.planted import classes_in_subspaces, subspaces

TRUE = np.arange(90) % 3
UNSURE = np.full((90, 3), 1 / 3)
AXES = {c: Subspace(direction=np.eye(2)[c], residual=np.eye(2)[[1 - c]]) for c in range(2)}


@pytest.mark.parametrize("flip", [1, -1])
def test_planted_wrong_labels_are_put_right_whatever_the_signs(flip):
    rng = np.random.default_rng(0)
    labels, settled, *_ = relabel(classes_in_subspaces(rng, TRUE), UNSURE, (TRUE + 1) % 3, subspaces(rng, flip))
    assert settled.mean() > 0.9
    assert (labels == np.where(settled, TRUE, (TRUE + 1) % 3)).all()


def test_no_label_moves_to_or_from_a_class_that_no_clean_site_supplies():
    rng = np.random.default_rng(0)
    given = np.arange(90) // 30
    known = {c: subspace for c, subspace in subspaces(rng).items() if c != 2}
    labels, settled, *_ = relabel(classes_in_subspaces(rng, TRUE), UNSURE, given, known)
    assert ((labels == 2) == (given == 2)).all()
    assert not settled[given == 2].any()


@pytest.mark.parametrize(("margin", "expected"), [(0, [0, 0]), (0.2, [0, 1]), (0.3, [1, 1])])
def test_a_label_changes_only_if_its_residual_leads_by_the_margin(margin, expected):
    # The residuals in class 0 are 0.75 and 0.9 of those in class 1.
    labels, settled, *_ = relabel(np.array([[4.0, 3], [10, 9]]), UNSURE[:2], np.array([1, 1]), AXES, margin=margin)
    assert labels.tolist() == expected
    assert (settled == (labels == 0)).all()


@pytest.mark.parametrize(
    ("given", "probabilities", "label", "suspect"),
    [
        (1, (0.9, 0.1, 0), 0, NO_LABEL),
        (1, (0.7, 0.3, 0), 1, NO_LABEL),  # the model is not sure enough
        (0, (0.1, 0.9, 0), 0, NO_LABEL),  # the model alone changes nothing
        (1, (0, 0, 1), 1, NO_LABEL),
        (2, (1, 0, 0), 2, 0),  # class 2 has no subspace
        (2, (0.4, 0, 0.6), 2, NO_LABEL),
        (NO_LABEL, (1, 0, 0), NO_LABEL, NO_LABEL),
    ],
)
def test_the_reference_model_must_be_sure_of_the_spectral_class(given, probabilities, label, suspect):
    found = relabel(np.array([[4.0, 3]]), np.array([probabilities]), np.array([given]), AXES, confidence=0.8)

    assert (found.labels.tolist(), found.suspects.tolist()) == ([label], [suspect])
    assert found.settled.tolist() == [label != given]
    assert found.scores["confidence"].tolist() == [probabilities[0]]


def test_a_given_class_without_a_subspace_has_no_scores_of_its_own():
    scores = relabel(np.array([[4.0, 3], [4, 3]]), UNSURE[:2], np.array([1, 2]), AXES).scores

    np.testing.assert_allclose(scores["alignment_recorded"], [0.6, np.nan])
    np.testing.assert_allclose(scores["residual_recorded"], [4, np.nan])
