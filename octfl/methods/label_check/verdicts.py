"""From the sites' accounts to a verdict on each, or to the reason why there can be none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octfl.federation.method import Judgement, Verdict
from octfl.methods.label_check.client import Account
from octfl.methods.label_check.settings import CheckSettings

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


def _own_verdict(explanation: Explanation, k: int, account: Account, classes: int) -> tuple[Verdict, str]:
    """What the site's own evidence says."""
    if account.judged < _FEWEST_SCANS:
        return "undetermined", f"Only {account.judged} of its scans could be judged, which is too few."
    if explanation.contested()[k]:
        return "undetermined", f"The sites disagree on which class is which, and none can be shown right. {_ASK}"
    if explanation.flagged[k, 0]:
        return "noisy", "A confusion table explains its labels far better than their being right does."
    if account.agreement < 1 / classes + _LEAST_AGREEMENT_BEYOND_CHANCE * (1 - 1 / classes):
        return "undetermined", "The features predict its labels too poorly to tell right ones from wrong ones."
    return "clean", "What the other scans look like explains its labels."


def _require_anchors(judgements: Mapping[str, Judgement]) -> None:
    """A site is called noisy only if every class has a clean site to say what it looks like."""
    held = [(j.verdict, name) for j in judgements.values() for name in j.evidence.get("recorded_as", {})]
    orphans = sorted({name for _, name in held} - {name for verdict, name in held if verdict == "clean"})
    for judgement in judgements.values():
        if orphans and judgement.verdict == "noisy":
            judgement.verdict = "undetermined"
            judgement.reason = f"Its labels look noisy, but no clean site holds {', '.join(orphans)}. {_ASK}"


def judge(explanation: Explanation, sites: Sequence[str], classes: Sequence[str]) -> dict[str, Judgement]:
    """A judgement on each of `sites`. Its evidence says whether the test flagged the site, whatever the verdict."""
    judgements = {}
    for site in sites:
        reason = "No other patients stand for its classes." if site in explanation.answered else "It missed the check."
        judgement = Judgement(verdict="undetermined", reason=reason)
        if site in explanation.accounts:
            k = list(explanation.accounts).index(site)
            verdict, reason = _own_verdict(explanation, k, explanation.accounts[site], len(classes))
            evidence = {"table_needed": bool(explanation.flagged[k, 0]), **_evidence(explanation, k, classes)}
            judgement = Judgement(verdict=verdict, reason=reason, evidence=evidence)
        if site in explanation.settings.trusted_sites:
            doubt = ", though the evidence is against it" if judgement.evidence.get("table_needed") else ""
            judgement.verdict, judgement.reason = "clean", f"It is named in 'trusted_sites'{doubt}."
        judgements[site] = judgement
    _require_anchors(judgements)
    return judgements
