"""The scores of each site's heads: on its own patients, and on classes that it has seen rarely or never."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from octfl.federation.method import State
from octfl.federation.personalization.heads import HeadEvaluations, Heads
from octfl.federation.server.central_test import CentralTest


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


def _over_sites(heads: Heads, local: Mapping[str, np.ndarray], on_test_set: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """One kind of head's measures, from its confusion matrices at each site and on the central test set."""
    sites = {}
    for site, table in local.items():
        counts = {c: count for c, (count, _) in heads.sites[site].items()}
        sites[site] = site_scores(table, on_test_set.get(site), counts)
    return {"sites": sites, "floor_at_25": worst_quarter(scores["floor"] for scores in sites.values())}


def compare_heads(
    heads: Heads, replies: Mapping[str, HeadEvaluations], test: CentralTest | None, state: State
) -> dict[str, Any]:
    """Both heads' measures at each site.

    A personal head never leaves, so it is rebuilt from what its site reported. A site that reported no class has only
    the local measure.
    """
    shared_test: dict[str, np.ndarray] = {}
    personal_test: dict[str, np.ndarray] = {}
    if test:
        score = test.under_heads(state)
        reporting = [site for site in replies if heads.sites[site]]
        shared_test = dict.fromkeys(reporting, score(heads.gaussians.head()))
        for site in reporting:
            personal_test[site] = score(heads.gaussians.head(heads.sites[site], heads.personal_scans))
    shared = {site: reply.shared.table.rows for site, reply in replies.items()}
    personal = {site: reply.personal.table.rows for site, reply in replies.items()}
    return {
        "shared_heads": _over_sites(heads, shared, shared_test),
        "personal_heads": _over_sites(heads, personal, personal_test),
    }
