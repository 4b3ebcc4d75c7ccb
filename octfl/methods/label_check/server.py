"""The label check at the coordinator, from the ridge fit to the verdicts."""

from dataclasses import dataclass

import numpy as np

from octfl.common.progress import log
from octfl.data.cases import healthy_class
from octfl.federation.method import Judgement
from octfl.federation.protocol.records import Empty
from octfl.federation.server.federation import Federation
from octfl.methods.label_check import client, features
from octfl.methods.label_check.classes import ClassFindings, enough_patients
from octfl.methods.label_check.messages import Beginning
from octfl.methods.label_check.notes import case_notes, site_notes
from octfl.methods.label_check.passes import run_passes
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.label_check.verdicts import judge, sites_with_usable_evidence
from octfl.methods.ridge.messages import array_of, rows_by_class
from octfl.methods.ridge.server import FederatedRidge
from octfl.models.volume_rule import VolumeRule

STEPS = (*features.STEPS, *client.STEPS)


@dataclass(frozen=True)
class CheckResult:
    """The outcome of the label check.

    Attributes:
        judgements: The verdict on every site.
        allowed: For each site that took part, whether a label may change from the row's class to the column's.
        notes: Sentences for the report.
        ridge: The fit on the trunk's features, which can take other targets.
        rule: Gives a case's answer from the check's logits for its slices. None without a healthy class.
    """

    judgements: dict[str, Judgement]
    allowed: dict[str, np.ndarray]
    notes: list[str]
    ridge: FederatedRidge
    rule: VolumeRule | None


def _check(federation: Federation, settings: CheckSettings, ridge: FederatedRidge, healthy: int | None) -> CheckResult:
    names = federation.classes
    trusted = settings.trusted_sites
    with_volumes = federation.roster.sites_with_volume_labels

    summary = ridge.cohort.sum(client.summarise_labels, Empty()).total
    patients_by_label = rows_by_class(summary.patients)[:, 0]
    beginning = Beginning(
        judged_classes=enough_patients(patients_by_label),
        leverage=ridge.leverage,
        separation=array_of(summary.separation),
    )
    classifier = run_passes(ridge.cohort, beginning, rows_by_class(summary.weights)[:, 0])

    findings = ridge.cohort.sum(client.weigh_evidence, classifier)
    evidence = {site: reply.evidence for site, reply in findings.each.items()}
    tables = [own.table.rows for own in evidence.values() if own.table]
    classes = ClassFindings.of(
        patients_by_label,
        patients_by_class=rows_by_class(findings.total.patients)[:, 0],
        moments=rows_by_class(findings.total.logit_moments),
        table=sum(tables, np.zeros((len(names), len(names)))),
    )
    usable = sites_with_usable_evidence(evidence)

    notes = site_notes({site: evidence[site] for site in usable}, trusted, names)
    if usable:
        notes += classes.notes(names)
    notes += case_notes(with_volumes, names, settings.healthy_class)
    rule = None
    if healthy is not None:
        rule = VolumeRule.of(healthy, classifier.log_shares(), classifier.case_calibration)
    return CheckResult(
        judgements=judge(federation.sites, evidence, trusted, classes, names, with_volumes),
        allowed={site: classes.allowed_changes() & (site in usable) for site in evidence},
        notes=notes,
        ridge=ridge,
        rule=rule,
    )


def run_check(federation: Federation, settings: CheckSettings) -> CheckResult:
    """Judge every site's labels. Each site keeps its posteriors, in a `SiteCheck`, for the rest of the round."""
    healthy = healthy_class(federation.classes, settings.healthy_class)  # a wrong name fails before the long pass
    log.info("Label check: passing the scans through %s", settings.check_backbone)
    return _check(federation, settings, features.begin_trunk_fit(federation, settings), healthy)
