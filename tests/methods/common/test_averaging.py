import numpy as np
import pytest

from octfl.methods.common.averaging import Update, combine, shares_by_distance, shares_by_size


def update(scans, *tensors):
    return Update(weights={str(i): np.array(t) for i, t in enumerate(tensors)}, scans=scans, loss=0)


def test_models_are_averaged_by_size_and_counters_come_from_the_largest_site():
    updates = {"a": update(100, [1.0, 2.0], 7), "b": update(300, [3.0, 6.0], 9), "idle": update(0, [9.0, 9.0], 0)}
    result = combine(updates, shares_by_size(updates), {})
    assert (result["0"].tolist(), result["1"]) == ([2.5, 5], 9)


def test_distance_aware_shares_give_the_worked_values():
    updates = {"a": update(100, [0.0]), "b": update(100, [1.0]), "c": update(200, [2.0])}
    shares = shares_by_distance(updates, ["a"], ["b", "c"])
    assert list(shares.values()) == pytest.approx([0.426933, 0.258948, 0.314120], abs=1e-6)


def test_distance_is_to_the_nearest_clean_model_and_summed_over_tensors():
    updates = {
        "a": update(100, [0.0, 0], [0.0]),
        "b": update(100, [1.0, 0], [0.0]),
        "c": update(200, [4.0, 4], [1.0]),
        "d": update(100, [0.0, 2], [1.0]),
    }
    shares = shares_by_distance(updates, ["a", "b"], ["c", "d"])
    assert list(shares.values()) == pytest.approx([0.299196, 0.299196, 0.220136, 0.181472], abs=1e-6)
    assert combine(updates, shares, {})["0"] == pytest.approx([1.179741, 1.243488], abs=1e-6)
    assert shares_by_distance(updates, ["absent"], ["c", "d"]) == pytest.approx(shares_by_size(updates))
