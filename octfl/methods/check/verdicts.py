"""From the sites' accounts to a verdict on each, or to the reason why there can be none."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from octfl.federation.method import Judgement, Verdict
from octfl.methods.check.settings import CheckSettings
from octfl.methods.check.site_half import Account

_FEWEST_SCANS = 15
_LEAST_AGREEMENT_BEYOND_CHANCE = 0.5
_ASK = "Name a site whose labels are known to be right in 'trusted_sites'."


class Explanation:
    """One start's accounts of all the sites that could be judged. Arrays are (sites, renamings)."""

    def __init__(self, accounts: Mapping[str, Account], settings: CheckSettings) -> None:
        self.settings, self.answered = settings, list(accounts)
        self.accounts = {site: account for site, account in accounts.items() if account.judged}
        self.trusted = np.array([site in settings.trusted_sites for site in self.accounts], dtype=bool)
        fitted = [(a, a.clean.values, a.table.rows) for a in self.accounts.values() if a.clean and a.table]
        shape = (len(fitted), -1 if fitted else 1)
        self.tables = [rows for _, _, rows in fitted]
        self.flagged = np.array([a.flagged(settings) for a, _, _ in fitted], dtype=bool).reshape(shape)
        self.clean = np.array([clean for _, clean, _ in fitted]).reshape(shape)
        self.noisy = np.array([a.noisy for a, _, _ in fitted])
        self.rates = np.array([a.rates() for a, _, _ in fitted]).reshape(shape)

    def fit(self) -> np.ndarray:
        """Shape (R,). The log-likelihood of all labels, at a price for each confusion table that it takes."""
        with_table = np.where(self.trusted, -np.inf, self.noisy - self.settings.min_evidence)
        return np.maximum(self.clean, with_table[:, None]).sum(axis=0)

    def best_renaming(self) -> int:
        """The one that contradicts the fewest trusted sites, then flags the fewest sites, then the fewest labels."""
        wrong = np.array([rows.sum() for rows in self.tables]) @ self.rates
        return int(np.lexsort((wrong, self.flagged.sum(axis=0), self.flagged[self.trusted].sum(axis=0)))[0])

    def contested(self) -> np.ndarray:
        """Shape (sites,). Whose flag would change under another renaming that flags no more sites."""
        blame = self.flagged.sum(axis=0) + len(self.flagged) * self.flagged[self.trusted].sum(axis=0)
        return (self.flagged[:, blame <= blame[0]] != self.flagged[:, :1]).any(axis=1)


def _evidence(explanation: Explanation, k: int, classes: Sequence[str]) -> dict[str, Any]:
    rows = explanation.tables[k]
    return {
        "log_likelihood_gain": round(float(explanation.noisy[k] - explanation.clean[k, 0]), 2),
        "noise_rate": round(float(explanation.rates[k, 0]), 4),
        "agreement": round(list(explanation.accounts.values())[k].agreement, 4),
        "recorded_as": {
            name: dict(zip(classes, row.round(1).tolist(), strict=True))
            for name, row in zip(classes, rows, strict=True)
            if row.any()
        },
    }


def _verdict(explanation: Explanation, k: int, account: Account, classes: Sequence[str]) -> tuple[Verdict, str]:
    flagged = explanation.flagged[:, 0] & ~explanation.trusted
    if explanation.contested()[k]:
        return "undetermined", f"The sites disagree on which class is which, and none can be shown right. {_ASK}"
    if flagged[k]:
        holds = np.stack(explanation.tables).sum(axis=2) > 0
        if orphans := list(compress(classes, holds.any(axis=0) & ~holds[~flagged].any(axis=0))):
            return "undetermined", f"Its labels look noisy, but no unflagged site holds {', '.join(orphans)}. {_ASK}"
        return "noisy", "A confusion table explains its labels far better than their being right does."
    chance = 1 / len(classes)
    if account.judged < _FEWEST_SCANS or not explanation.tables[k].any():
        return "undetermined", f"Only {account.judged} of its scans could be judged, too few to call it clean."
    if account.agreement < chance + _LEAST_AGREEMENT_BEYOND_CHANCE * (1 - chance):
        return "undetermined", "The features predict its labels too poorly to tell right ones from wrong ones."
    return "clean", "What the other scans look like explains its labels."


def judge(explanation: Explanation, sites: Sequence[str], classes: Sequence[str]) -> dict[str, Judgement]:
    """A judgement on each of `sites`. Its evidence says whether the test flagged the site, whatever the verdict."""
    judgements = {}
    for site in sites:
        reason = "No other patients stand for its classes." if site in explanation.answered else "It missed the check."
        judgement = Judgement(verdict="undetermined", reason=reason)
        if site in explanation.accounts:
            k = list(explanation.accounts).index(site)
            verdict, reason = _verdict(explanation, k, explanation.accounts[site], classes)
            evidence = {"table_needed": bool(explanation.flagged[k, 0]), **_evidence(explanation, k, classes)}
            judgement = Judgement(verdict=verdict, reason=reason, evidence=evidence)
        if site in explanation.settings.trusted_sites:
            doubt = ", though the evidence is against it" if judgement.evidence.get("table_needed") else ""
            judgement.verdict, judgement.reason = "clean", f"It is named in 'trusted_sites'{doubt}."
        judgements[site] = judgement
    return judgements
