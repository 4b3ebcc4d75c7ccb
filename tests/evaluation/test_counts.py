import numpy as np
import pytest

from octfl.evaluation.counts import scores


def test_macro_f1_leaves_out_a_class_that_never_occurs():
    # F1 is 2·3 / (4 + 5) for the first class and 2·4 / (6 + 5) for the second.
    found = scores(np.array([[3, 1, 0], [2, 4, 0], [0, 0, 0]]))
    assert found.model_dump(exclude_unset=True) == pytest.approx({"accuracy": 0.7, "macro_f1": (6 / 9 + 8 / 11) / 2})
    assert scores(np.zeros((2, 2))) is None
