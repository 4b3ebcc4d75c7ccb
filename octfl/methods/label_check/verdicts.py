"""From a site's evidence to a verdict, or to the reason why there can be none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octfl.federation.method import Judgement, Verdict
from octfl.methods.common.trust import override_trusted
from octfl.methods.label_check.classes import ClassFindings
from octfl.methods.label_check.messages import Evidence

_FEWEST_SCANS = 15
_FEWEST_CASES = 10
_FEWEST_PATIENTS_TO_ACCUSE = 10
_LEAST_SKILL = 0.5
"""The classifier must come this far from chance towards a perfect score."""
_LEAST_CORRECTABLE_SHARE = 0.25
_LEAST_LAYERED_SHARE = 0.5
_LEAST_UPRIGHT_SHARE = 0.75
_UPRIGHT_SITES_ONE_IN = 3
_LEAST_AGREEMENT = 0.5
_LEAST_Z_AT_ONE_SITE = 4
_LEAST_Z_OVER_ALL_SITES = 3


def disputed_classes(all_evidence: Mapping[str, Evidence]) -> list[int]:
    """The classes that some site names otherwise than the rest."""
    return sorted({c for evidence in all_evidence.values() for c in evidence.disputed_classes()})


def _lacks_upright_layers(evidence: Evidence, all_evidence: Mapping[str, Evidence]) -> bool:
    """Whether the site's scans fail to look like upright B-scans, in a federation where enough sites' scans do."""
    judged = [other for other in all_evidence.values() if other.table]
    upright_sites = sum(other.upright >= _LEAST_UPRIGHT_SHARE for other in judged)
    if _UPRIGHT_SITES_ONE_IN * upright_sites < len(judged):
        return False
    labels_look_wrong = evidence.flagged or evidence.agreement < _LEAST_AGREEMENT
    return evidence.layered < _LEAST_LAYERED_SHARE or (evidence.upright < _LEAST_UPRIGHT_SHARE and labels_look_wrong)


def _labels_relate_to_scans(all_evidence: Mapping[str, Evidence]) -> bool:
    """Whether scans with the same label look alike beyond chance: at one site, or over all by Stouffer's method.

    If they do not, the passes of the check would only confirm their own guesses.
    """
    scores = [evidence.separation_z for evidence in all_evidence.values() if evidence.separation_z is not None]
    if not scores:
        return False
    return max(scores) > _LEAST_Z_AT_ONE_SITE or sum(scores) / len(scores) ** 0.5 > _LEAST_Z_OVER_ALL_SITES


def sites_with_usable_evidence(all_evidence: Mapping[str, Evidence]) -> list[str]:
    """The sites whose noise model means something. At the others it is not reported, and marks no label."""
    if not _labels_relate_to_scans(all_evidence):
        return []
    return [
        site
        for site, evidence in all_evidence.items()
        if evidence.table and not _lacks_upright_layers(evidence, all_evidence)
    ]


def _correctable_share(table: np.ndarray, classes: ClassFindings) -> float:
    """The share of a site's wrong labels that the check may change."""
    wrong = table.sum() - np.trace(table)
    return float(table[classes.allowed_changes()].sum() / wrong) if wrong > 0 else 1.0


def _classifier_is_too_weak(evidence: Evidence, classes: ClassFindings) -> bool:
    """Whether the classifier is too weak here. A flagged site's labels cannot measure it, so its sharpness does."""
    least = _LEAST_SKILL + (1 - _LEAST_SKILL) / len(classes.confirmed)
    accuracy = evidence.sharpness if evidence.flagged else evidence.agreement
    return not classes.any_separable() or accuracy < least


def _verdict(
    evidence: Evidence,
    all_evidence: Mapping[str, Evidence],
    classes: ClassFindings,
    fewest_labels: int,
    disputed: list[str],
) -> tuple[Verdict, str]:
    if evidence.judged < fewest_labels:
        return "undetermined", (
            f"Only {evidence.judged} of its labels could be judged, which is too few. A volume or eye has one label. "
            "A label is judged only if its class has enough patients at the sites that hold 'min_class_count' of them."
        )
    if not evidence.table:
        return "undetermined", "It has fewer patients than its 'min_class_count', which is too few to judge."
    if not _labels_relate_to_scans(all_evidence):
        return "undetermined", "At no site do scans with the same label look more alike than chance would explain."
    if _lacks_upright_layers(evidence, all_evidence):
        return (
            "undetermined",
            "Its scans lack the others' level layers. Check that they are upright B-scans.",
        )
    if disputed:
        return "undetermined", (
            f"The sites disagree about {' and '.join(disputed)}, and none can be shown right. Name a site whose labels "
            "are known to be right in 'trusted_sites'."
        )
    if _classifier_is_too_weak(evidence, classes):
        return "undetermined", "The classifier is not accurate enough here to tell right labels from wrong ones."
    if not evidence.flagged:
        return "clean", "Its labels agree with the classifier about as often as correct labels would."
    if _correctable_share(evidence.table.rows, classes) < _LEAST_CORRECTABLE_SHARE:
        return "undetermined", (
            "Its labels disagree with the classifier mainly in classes that are too rare, or too alike, to correct."
        )
    if evidence.implausible:
        return "undetermined", (
            "Its labels look noisy, but the corrections would empty one of its classes, or no other site's scans bear "
            "them out. Its scanner may explain that as well, so the changes are only proposed."
        )
    if evidence.patients < _FEWEST_PATIENTS_TO_ACCUSE:
        return "undetermined", f"Its labels look noisy, but its {evidence.patients} patients are too few to be sure."
    return "noisy", "Its labels disagree with the classifier much more often than chance would explain."


def _for_summary(evidence: Evidence, names: Sequence[str]) -> dict[str, Any]:
    """The evidence as `summary.json` spells it."""
    assert evidence.table
    return {
        "table_needed": evidence.flagged,
        "log_likelihood_gain": round(evidence.gain, 2),
        "noise_rate": round(evidence.noise_rate, 4),
        "agreement": round(evidence.agreement, 4),
        "recorded_as": {
            name: dict(zip(names, row.round(1).tolist(), strict=True))
            for name, row in zip(names, evidence.table.rows, strict=True)
            if row.any()
        },
    }


def judge(
    sites: Sequence[str],
    all_evidence: Mapping[str, Evidence],
    trusted: Sequence[str],
    classes: ClassFindings,
    names: Sequence[str],
    sites_with_volume_labels: Sequence[str] = (),
) -> dict[str, Judgement]:
    """The judgement on each site. `names` are those of the classes."""
    judgements = {site: Judgement(verdict="undetermined", reason="It missed the check.") for site in sites}
    usable = sites_with_usable_evidence(all_evidence)
    is_settled = not set(trusted).isdisjoint(usable)
    disputed = [] if is_settled else [names[c] for c in disputed_classes({site: all_evidence[site] for site in usable})]
    for site, evidence in all_evidence.items():
        fewest_labels = _FEWEST_CASES if site in sites_with_volume_labels else _FEWEST_SCANS
        verdict, reason = _verdict(evidence, all_evidence, classes, fewest_labels, disputed)
        judgements[site] = Judgement(
            verdict=verdict,
            reason=reason,
            labels_doubted=site in usable and evidence.flagged,
            evidence=_for_summary(evidence, names) if site in usable else {},
        )
    return override_trusted(judgements, trusted)
