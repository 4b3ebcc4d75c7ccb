"""Scoring a model that was trained on cases. It calls many slices of a diseased eye healthy, and is right to."""

from typing import Any

import numpy as np
from scipy.special import softmax

from octfl.data.cases import members
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.models.volume_rule import VolumeRule, by_case

_KEY = "volume rule"


class Pooling(Record):
    """How the run's model answers for a whole case: by a rule, or without one by the mean."""

    rule: VolumeRule | None


@Step
def keep_volume_rule(site: Site[Any], request: Pooling) -> Empty:
    """Have the site's scores use that rule for the rest of the run."""
    site.remember(_KEY, request)
    return Empty()


def predicted(site: Site[Any], logits: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """Shape (N,). Each scan's predicted class, which in a run that trains on cases is that of its whole case."""
    if (pooling := site.recall(_KEY, Pooling)) is None or not len(logits):
        return logits.argmax(axis=1)
    return by_case(softmax(logits, axis=1), members(cases), pooling.rule).argmax(axis=1)
