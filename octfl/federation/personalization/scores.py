"""The scores of each site's heads: on its own patients, and on classes that it has seen rarely or never."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from octfl.federation.evaluation import CentralTest
from octfl.federation.personalization.heads import HeadEvaluations, Heads
from octfl.models.mahalanobis import ClassMeans
from octfl.models.weights import Weights


def site_scores(local: np.ndarray, test: np.ndarray | None, counts: Mapping[int, float]) -> dict[str, float | None]:
    """FedGRC's measures, from count tables of the site's held-back scans and of the central test set.

    Each is None where there is nothing to measure it on. `counts` holds the site's training scans by class.
    """
    recalls = {} if test is None else {c: row[c] / row.sum() for c, row in enumerate(test) if row.sum()}

    def mean_recall(classes: Iterable[int]) -> float | None:
        found = [recalls[c] for c in classes if c in recalls]
        return float(np.mean(found)) if found else None

    scores = {
        "local": float(np.trace(local) / local.sum()) if local.sum() else None,
        "global": mean_recall(recalls),
        "unseen": mean_recall(recalls.keys() - counts.keys()),
        "rare": mean_recall(sorted(counts, key=lambda c: (counts[c], c))[: min(2, len(local) - 1)]),
    }
    return scores | {"floor": floor(scores[name] for name in ("local", "unseen", "rare"))}


def floor(scores: Iterable[float | None]) -> float | None:
    """The lowest of the scores that are defined."""
    return min((score for score in scores if score is not None), default=None)


def worst_quarter(floors: Iterable[float | None]) -> float | None:
    """F@25: the mean floor of the quarter of the sites with the lowest."""
    known = sorted(value for value in floors if value is not None)
    return float(np.mean(known[: math.ceil(len(known) / 4)])) if known else None


def compare_heads(
    heads: Heads, local: Mapping[str, HeadEvaluations], test: CentralTest | None, weights: Weights, halfway: float
) -> dict[str, Any]:
    """Both heads' measures at each site.

    A personal head never leaves, so it is rebuilt from what its site reported. A site that reported no class has only
    the local measure.
    """
    tables = test.under_heads(weights) if test else lambda head: None
    shared, found = tables(heads.gaussians.head()), {}

    def tested(kind: str, own: ClassMeans) -> np.ndarray | None:
        return None if not own else shared if kind == "shared" else tables(heads.gaussians.head(own, halfway))

    for kind in ("shared", "personal"):
        sites = {
            site: site_scores(
                getattr(reply, kind).table.rows,
                tested(kind, heads.sites[site]),
                {c: count for c, (count, _) in heads.sites[site].items()},
            )
            for site, reply in local.items()
        }
        found[f"{kind}_heads"] = {"sites": sites, "floor_at_25": worst_quarter(s["floor"] for s in sites.values())}
    return found
