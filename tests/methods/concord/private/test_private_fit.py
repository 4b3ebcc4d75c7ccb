import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from octfl.federation.privacy.sums import patient_sum
from octfl.methods.common.vectors import unit
from octfl.methods.concord.private import descent
from octfl.models.heads import LogisticHead
from octfl.models.weights import load_weights

D, C = 6, 3


def test_each_patients_mean_is_scaled_by_its_length_or_the_floor():
    right = np.array([[3.0, 0], [0, 0.1], [3, 8], [np.nan, 1]])

    total = patient_sum(np.array([7, 2, 7, 5]), np.ones((4, 1)), right, floor=0.5)

    # Patient 7's mean is (3, 4), of length 5. Patient 2's is shorter than the floor. Patient 5 adds nothing.
    np.testing.assert_allclose(total, [[0.6, 0.8 + 0.2]])


def releases(patients, features, labels, direction, length, coefficients):
    x = descent.inputs(features, direction, length)
    return {
        "patients": descent.patient_count(patients),
        "direction": descent.direction_sum(patients, features),
        "lengths": descent.length_histogram(patients, features, direction),
        "gradient": descent.gradient_sum(patients, x, labels, coefficients),
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@given(
    seed=st.integers(0, 2**32),
    others=st.sampled_from([0, 1, 40, 3000]),
    scans=st.integers(1, 500),
    size=st.sampled_from([0, 1e-4, 1, 6e4, np.inf, np.nan]),
    spread=st.sampled_from([0, 0.1, 10]),
    length=st.sampled_from([1e-30, 1e-2, 1, 1e4]),
    steepness=st.sampled_from([0, 1, 1e6]),
)
def test_one_patient_with_any_scans_moves_no_release_by_more_than_one(
    seed, others, scans, size, spread, length, steepness
):
    rng = np.random.default_rng(seed)
    patients = rng.permutation(np.append(rng.integers(0, others + 1, others) * 2, [others | 1] * scans))
    added, features = patients % 2 == 1, rng.normal(size=(len(patients), D))
    features[added] = size * (rng.normal(size=D) + spread * features[added])
    labels = np.where(added & (spread == 0), 0, rng.integers(0, C, len(patients)))
    data = patients, features.astype(np.float16), labels
    request = unit(rng.normal(size=D)), length, steepness * rng.normal(size=(C, D + 1))

    after, before = releases(*data, *request), releases(*(part[~added] for part in data), *request)

    assert after.keys() == descent.SHARES.keys()
    for name in after:
        assert np.linalg.norm(after[name] - before[name]) <= 1 + 1e-4, name


def test_a_patient_whom_the_model_gets_wrong_reaches_the_bound_in_every_release():
    found = releases(np.zeros(49), np.ones((49, D)), np.zeros(49), np.eye(D)[0], 1, np.zeros((C, D + 1)))

    assert [np.linalg.norm(values) for values in found.values()] == pytest.approx([1] * 4)


@pytest.mark.parametrize("length", [0.003, 17, 2000])
def test_the_typical_length_is_found_through_noise(length):
    rng = np.random.default_rng(0)
    features = np.column_stack([np.full(500, 5 * length), length * unit(rng.normal(size=(500, 8)))])
    features *= rng.lognormal(0, 0.2, (500, 1))

    histogram = descent.length_histogram(np.arange(500), features, np.eye(9)[0])

    assert descent.typical_length(histogram + rng.normal(0, 10, descent.BINS)) == pytest.approx(length, rel=0.08)


def test_the_stored_head_gives_the_probabilities_that_training_saw_and_doubts_long_inputs():
    rng = np.random.default_rng(0)
    features, direction, coefficients = rng.normal(3, 1, (50, D)), unit(np.ones(D)), rng.normal(size=(C, D + 1))
    x = descent.inputs(features, direction, 2)

    load_weights(head := LogisticHead(D, C), descent.head_tensors(direction, 2, coefficients))

    z = torch.from_numpy(features).float()
    np.testing.assert_allclose(head(z).softmax(dim=1), descent.probabilities(x, coefficients), atol=1e-5)
    np.testing.assert_equal(head.unfamiliar(z).numpy(), long := np.linalg.norm(x[:, :-1], axis=1) > 1.4)
    assert 0 < long.sum() < 50
