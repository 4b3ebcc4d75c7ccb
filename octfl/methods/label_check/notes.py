"""The label check's notes for the report."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from math import isclose

from octfl.data.cases import healthy_class
from octfl.methods.label_check.messages import Evidence
from octfl.methods.label_check.verdicts import disputed_classes


def _hold_the_same_scans(a: Evidence, b: Evidence) -> bool:
    """Whether two sites have the same counts and the same leverage, as copies of each other do."""
    return (a.judged, a.patients) == (b.judged, b.patients) and isclose(a.leverage, b.leverage, rel_tol=1e-5)


def _naming_notes(all_evidence: Mapping[str, Evidence], trusted: Sequence[str], names: Sequence[str]) -> list[str]:
    """A sentence on the sites that call some classes by other names."""
    dissenters = [site for site, evidence in all_evidence.items() if evidence.disputed_classes()]
    disputed = " and ".join(names[c] for c in disputed_classes(all_evidence))
    if dissenters and not trusted:
        return [
            f"The sites disagree about {disputed}: at {', '.join(dissenters)}, those names stand for other scans than "
            "elsewhere. A majority can be wrong, so no label was changed. Look at some of those scans, and run again "
            "with a site whose labels are right in 'trusted_sites', as in --set trusted_sites=[NAME]."
        ]
    if trusted and 2 * len(dissenters) > len(all_evidence):
        return [
            f"Most sites agree with each other against {', '.join(trusted)} about {disputed}, and were overruled only "
            "because of 'trusted_sites'. Check the trusted labels."
        ]
    return []


def site_notes(all_evidence: Mapping[str, Evidence], trusted: Sequence[str], names: Sequence[str]) -> list[str]:
    """Sentences on the sites that deserve a look, whatever their verdicts. `names` are those of the classes."""
    notes = _naming_notes(all_evidence, trusted, names)
    notes += [
        f"{a} and {b} seem to hold the same scans. Each would then confirm the other's labels, so keep only one."
        for a, b in combinations(all_evidence, 2)
        if _hold_the_same_scans(all_evidence[a], all_evidence[b])
    ]
    flagged_but_trusted = [site for site in trusted if site in all_evidence and all_evidence[site].flagged]
    if flagged_but_trusted:
        notes.append(f"'trusted_sites' names {', '.join(flagged_but_trusted)}, but the check finds those labels noisy.")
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
