"""Verdicts on sites from one mixture, as FedCorr, FedNoRo and FedELC give them."""

from collections.abc import Mapping

import numpy as np

from octfl.federation.method import Judgement, State
from octfl.federation.server.exchange import Federation
from octfl.methods.common.mixtures import split
from octfl.methods.common.trust import override_trusted


def judge_sites(federation: Federation, state: State, values: Mapping[str, np.ndarray], measure: str) -> None:
    """Call noisy the sites whose `values` fall in the high group. `measure` says in words what those are."""
    high = split(np.array(list(values.values())))
    if high is None:
        state.note(f"The sites could not be split by their {measure}, so all were taken as clean.")
    elif len(values) < 5:
        state.note("With fewer than five sites, the split into clean and noisy rests on little evidence.")
    found = {}
    for i, site in enumerate(values):
        noisy = high is not None and bool(high[i])
        reason = f"It falls among the sites with the {'higher' if noisy else 'lower'} {measure}."
        found[site] = Judgement(
            verdict="noisy" if noisy else "clean",
            reason="The sites could not be split." if high is None else reason,
            evidence={"split_score": round(float(np.mean(values[site])), 6) if values[site].size else None},
        )
    state.judgements |= override_trusted(found, federation.settings.trusted_sites)
