import numpy as np
import pytest

from octfl.methods.published.fedsir import spectral
from octfl.methods.published.fedsir.settings import StageOneSettings, distillation_weight, relabel_rounds
from tests.methods.published.fedsir.planted import classes_in_subspaces


@pytest.mark.parametrize("sign", [1, -1])
def test_descriptors_give_the_worked_values_whatever_the_signs(sign):
    found = spectral.descriptors(np.array([[1, 0], [0.6 * sign, 0.8 * sign], [0, 1]]))
    assert found == pytest.approx([0.466667, 0.333333, 0.8], abs=1e-6)


def test_the_rank_is_two_at_the_tie():
    spectrum = spectral.class_spectrum(np.diag([8, 2, 0.6, 0.4]))
    assert (spectrum.gap, spectrum.share) == pytest.approx((0.75, 0.727273), abs=1e-6)
    np.testing.assert_allclose(np.abs(spectrum.directions.vectors), np.eye(4)[[0, 2, 3]], atol=1e-12)


def test_schedules_give_the_worked_values():
    assert [distillation_weight(t, 100) for t in (0, 25.5, 49)] == pytest.approx([0.001348, 0.057301, 0.2], abs=1e-6)
    assert distillation_weight(5.1, 20) == pytest.approx(0.057301, abs=1e-6)
    assert [relabel_rounds(n) for n in (100, 2, 1)] == [{20, 40, 60, 80}, {1}, set()]
    assert StageOneSettings(batch_size=128).stage1_rate(100_000) == 5e-5


def test_the_mixture_calls_the_sites_with_alike_classes_noisy_and_equal_sites_clean():
    similarity = np.array([0.5, 0.9, 0.52, 0.93, 0.91])
    by_site = np.column_stack([similarity, similarity**2, similarity + 0.05])
    assert (spectral.noisy_posteriors(by_site, 0) > 0.5).tolist() == [False, True, False, True, True]
    assert not spectral.noisy_posteriors(np.ones((4, 3)), 0).any()


def test_small_holders_do_not_blur_the_largest_ones_view():
    rng = np.random.default_rng(0)
    large, small = (spectral.class_spectrum(classes_in_subspaces(rng, np.full(n, c))) for n, c in ((60, 0), (30, 1)))
    np.testing.assert_array_equal(spectral.consensus_subspace([small, large]).direction, large.directions.vectors[0])


@pytest.mark.parametrize(("rank", "axes"), [(1, [0]), (3, [0, 1, 2]), (9, [0, 1, 2, 3]), (None, [0, 1])])
def test_the_principal_directions_are_the_first_ones(rank, axes):
    spectrum = spectral.class_spectrum(np.diag([8, 2, 0.6, 0.4]), rank, principal=True)
    np.testing.assert_allclose(np.abs(spectrum.directions.vectors), np.eye(4)[axes], atol=1e-12)


def test_no_rank_sends_more_than_13_directions():
    assert len(spectral.class_spectrum(np.diag(np.arange(1.0, 41)), 30, principal=True).directions.vectors) == 13


@pytest.mark.parametrize("sign", [1, -1])
def test_pooling_counts_every_site_by_its_scans_and_leaves_the_complement_as_residual(sign):
    # Three scans along (1, 0, 0) and one along (0.6, 0.8, 0) scatter as [[3.36, 0.48], [0.48, 0.64]].
    sites = [np.array([[1.0, 0, 0]] * 3), sign * np.array([[0.6, 0.8, 0]])]
    subspace = spectral.pooled_subspace([spectral.class_spectrum(z, 1, principal=True) for z in sites])

    direction = np.array([0.985644, 0.168837, 0])
    assert np.abs(subspace.direction) == pytest.approx(direction, abs=1e-5)
    assert subspace.residual.T @ subspace.residual == pytest.approx(
        np.eye(3) - np.outer(direction, direction), abs=1e-5
    )


def test_a_class_with_no_features_has_no_pooled_subspace():
    assert spectral.pooled_subspace([]) is None
    assert spectral.pooled_subspace([spectral.class_spectrum(np.zeros((6, 4)), 3, principal=True)]) is None
