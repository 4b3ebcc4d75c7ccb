"""Which protections a run had, in the words of the report and the model card."""

import math
from typing import NamedTuple

from octfl.common.text import counted
from octfl.reporting.summary import Privacy, Summary
from octfl.reporting.wording import listed


class Protection(NamedTuple):
    """One layer of protection, and what its presence or absence means."""

    name: str
    in_force: bool
    meaning: str


def _gate(summary: Summary, named: bool) -> Protection:
    unit = summary.privacy.small_groups_by
    meaning = f"No scan, path or patient id left a site, and each site withheld statistics over too few {unit}."
    if summary.private:
        meaning = "No scan, path, patient id, class name or exact count left a site."
    without = [name for name, site in summary.sites.items() if not site.patient_ids]
    if without:
        where = listed(without) if named else counted(len(without), "site")
        meaning += f" At {where}, some or all scans had no patient id, so each such file counted as a patient."
    return Protection("Data minimisation", True, f"{meaning} This is no formal guarantee.")


def _secure_aggregation(summary: Summary) -> Protection:
    if not summary.privacy.secure_aggregation:
        return Protection("Secure aggregation", False, "The coordinator saw each site's own weights or sums.")
    meaning = (
        "The coordinator got weights and feature statistics only as sums over several sites. That holds if it "
        "followed the protocol, which has had no outside audit. It does not hide the sums, anything that can be "
        "derived from them, or a site's own verdict and scores."
    )
    if len(summary.sites) == 2:
        meaning += " From a sum and its own part, each of the two sites can work out the other's."
    return Protection("Secure aggregation", True, meaning)


def _differential_privacy(privacy: Privacy) -> Protection:
    if privacy.epsilon is None:
        return Protection(
            "Differential privacy", False, "Nothing bounds what the results can reveal about one patient."
        )
    weaker = ""
    if privacy.secure_aggregation and privacy.epsilon_against_a_site:
        weaker = (
            " Each site added a part of the noise, so this assumes that all parties followed the protocol. Against "
            f"one of the other sites, ε = {math.ceil(privacy.epsilon_against_a_site * 100) / 100:g}."
        )
    return Protection(
        "Differential privacy",
        True,
        f"ε = {privacy.epsilon:g} and δ = {privacy.delta:g} bound what the model and all that the sites sent can "
        f"reveal about one patient at one site.{weaker} It does not cover the central test set, other runs, whether a "
        "site failed or how long it took, and has had no outside audit.",
    )


def in_plain_words(summary: Summary) -> list[str]:
    """Summarise `protections`, for the top of the report."""
    privacy = summary.privacy
    aggregation = "Secure aggregation was off: the coordinator saw each site's own weights or sums."
    if privacy.secure_aggregation:
        aggregation = (
            "Secure aggregation was on: apart from each site's figures in this report, a coordinator that followed "
            "the protocol saw only sums over the sites."
        )
    revealed = "Without differential privacy, the results could still reveal information about a patient."
    if privacy.epsilon:
        revealed = (
            "Differential privacy limits what the results can reveal about any one patient. The limit is "
            f"ε = {privacy.epsilon:g}; a larger ε protects less."
        )
    return ["No scan, file name or patient id left a site.", aggregation, revealed]


def protections(summary: Summary, *, named: bool = True) -> list[Protection]:
    """List each layer, whether it was in force or not. Unless `named`, the words name no site."""
    return [_gate(summary, named), _secure_aggregation(summary), _differential_privacy(summary.privacy)]
