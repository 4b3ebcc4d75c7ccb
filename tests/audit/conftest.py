import numpy as np
import pytest

from octfl.audit.store import LabelStore
from octfl.data.records import Scan


@pytest.fixture
def scans():
    return [Scan(f"Smith-{i}.png", 1, f"{i:064x}", patient="Smith", label=label) for i, label in enumerate("AABB")]


@pytest.fixture
def open_store(tmp_path, scans):
    """Opens a run on the state in `tmp_path`, in its first round."""

    def opened(run="r1", policy="apply", began=None, classes="ABC"):
        store = LabelStore(tmp_path, "site", run=run, method="m", policy=policy, classes=classes)
        store.open(scans, np.zeros(len(scans), bool), {})
        store.begin_round(1, began)
        return store

    return opened
