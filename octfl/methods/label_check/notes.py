"""The label check's notes for the report."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from math import isclose

from octfl.data.cases import healthy_class
from octfl.methods.label_check.messages import Evidence
from octfl.methods.label_check.verdicts import has_domain_shift


def _hold_the_same_scans(a: Evidence, b: Evidence) -> bool:
    """Whether two sites have the same counts and the same, unusually low, leverage, as copies of each other do."""
    if not (a.transfer and b.transfer) or a.judged != b.judged or a.patients != b.patients:
        return False
    return a.transfer.leverage < 1 and isclose(a.transfer.leverage, b.transfer.leverage, rel_tol=1e-3)


def site_notes(all_evidence: Mapping[str, Evidence], trusted: Sequence[str], trusted_outvoted: bool) -> list[str]:
    """Sentences on the sites that deserve a look, whatever their verdicts.

    Args:
        trusted_outvoted: Renaming the classes would blame fewer sites, but a trusted one among them.
    """
    notes = []
    shifted = [site for site, evidence in all_evidence.items() if has_domain_shift(evidence)]
    if shifted:
        notes.append(
            f"The scans of {', '.join(shifted)} are unlike the other sites', perhaps from another scanner or export. "
            "The check is less reliable there."
        )
    notes += [
        f"{a} and {b} seem to hold the same scans. Each would then confirm the other's labels, so keep only one."
        for a, b in combinations(all_evidence, 2)
        if _hold_the_same_scans(all_evidence[a], all_evidence[b])
    ]
    flagged_but_trusted = [site for site in trusted if site in all_evidence and all_evidence[site].flagged]
    if flagged_but_trusted:
        notes.append(f"'trusted_sites' names {', '.join(flagged_but_trusted)}, but the check finds those labels noisy.")
    elif trusted and trusted_outvoted:
        notes.append(
            f"Most sites agree with each other against {', '.join(trusted)} on which class is which, and were "
            "overruled only because of 'trusted_sites'. Check the trusted labels."
        )
    return notes


def case_notes(sites: Sequence[str], classes: Sequence[str], chosen_healthy_class: str | None) -> list[str]:
    """A sentence on how the volumes or eyes of `sites` were judged, if there are such sites."""
    if not sites:
        return []
    note = f"At {', '.join(sites)}, the check judged each volume or eye as one case."
    healthy = healthy_class(classes, chosen_healthy_class)
    if healthy is None:
        note += (
            " No class is known to mean no finding, so a case's slices were averaged, which can hide a small lesion. "
            "If there is such a class, set 'healthy_class'."
        )
    elif chosen_healthy_class is None:
        note += f" It took {classes[healthy]} for the healthy class; 'healthy_class' can name another."
    return [note]
