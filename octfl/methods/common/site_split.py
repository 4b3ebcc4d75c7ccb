"""Splitting sites into clean and noisy with one Gaussian mixture, as FedCorr, FedNoRo and FedELC do."""

from collections.abc import Mapping

import numpy as np

from octfl.federation.method import Judgement, State
from octfl.federation.server.federation import Federation
from octfl.methods.common.mixtures import high_group
from octfl.methods.common.trust import override_trusted


def judge_sites(federation: Federation, state: State, scores: Mapping[str, np.ndarray], score_name: str) -> None:
    """Judge the sites whose `scores` fall in the mixture's higher component as noisy, and the others as clean."""
    is_high = high_group(np.array(list(scores.values())))
    if is_high is None:
        state.note(f"The sites could not be split by their {score_name}, so all were taken as clean.")
    elif len(scores) < 5:
        state.note("With fewer than five sites, the split into clean and noisy rests on little evidence.")
    judgements = {}
    for index, (site, score) in enumerate(scores.items()):
        evidence = {"split_score": round(float(np.mean(score)), 6) if score.size else None}
        if is_high is None:
            judgements[site] = Judgement(verdict="clean", reason="The sites could not be split.", evidence=evidence)
        elif is_high[index]:
            reason = f"It falls among the sites with the higher {score_name}."
            judgements[site] = Judgement(verdict="noisy", reason=reason, evidence=evidence)
        else:
            reason = f"It falls among the sites with the lower {score_name}."
            judgements[site] = Judgement(verdict="clean", reason=reason, evidence=evidence)
    state.judgements |= override_trusted(judgements, federation.settings.trusted_sites)
