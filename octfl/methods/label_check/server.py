"""The coordinator's side of the label check: it adds up the sites' replies, and follows several starts at once."""

from dataclasses import dataclass

import numpy as np

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cases import healthy_class
from octfl.federation.evaluation import Model
from octfl.federation.method import Judgement
from octfl.federation.server.exchange import Federation
from octfl.methods.label_check import client
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.calibration import first_matrix
from octfl.methods.label_check.case_calibration import calibrate_cases, case_notes, next_calibration
from octfl.methods.label_check.classes import ClassFindings
from octfl.methods.label_check.pooling import Pool, by_class, calibrated, for_sites, over_pool, values
from octfl.methods.label_check.renaming import best_renaming, renamings
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.label_check.verdicts import judge, site_notes
from octfl.models.trunk_weights import trunk_weights
from octfl.models.volume_rule import VolumeRule

STEPS = (
    client.count_holdings,
    client.sum_powers,
    client.embed_scans,
    client.sum_products,
    client.leave_patients_out,
    client.begin_starts,
    client.calibrate_scores,
    calibrate_cases,
    client.fit_noise_models,
    client.weigh_evidence,
)
FEATURES = {"ridge-label-check", "whole-cases"}
_PASSES: tuple[m.Believe, ...] = ("anchors",) * 3 + ("trusted",) * 9 + ("unflagged",) * 2
"""Whose labels each pass takes as right."""
_RENAME_AFTER = (3, 5)
_FIRST_NEWTON_STEPS = 4
_CHOOSE_AFTER = 6
_ALL = (-1, m.BINS)
_TRUSTED_ALONE = (m.BINS, m.BINS)


@dataclass(frozen=True)
class CheckResult:
    """A verdict on every site, the changes of class that it may make, notes for the report, and the sites' sums.

    `rule` gives a case's answer from the check's logits for its slices. There is none without a healthy class.
    """

    judgements: dict[str, Judgement]
    allowed: dict[str, np.ndarray]
    notes: list[str]
    pool: Pool
    rule: VolumeRule | None


def require_two_sites(sites: list[str]) -> None:
    """Refuse a run with one site, since the check compares sites with each other."""
    if len(sites) < 2:
        raise InputError("The label check compares sites, and the run has only one. Add a site, or use fedavg.")


def _anchor_ranges(separations: np.ndarray, trusted: bool) -> list[tuple[int, int]]:
    """The anchors of each start but the first: the sites whose classes lie furthest apart, or the trusted ones."""
    best = np.repeat(np.arange(m.BINS), separations.round().astype(int))[::-1][:3].tolist()
    ranges = [(rank, rank) for rank in best] + [(rank, m.BINS) for rank in best[-1:]] + [_TRUSTED_ALONE] * trusted
    return list(dict.fromkeys(ranges))


class _Check:
    """One attempt at the check, with the sites of one pool."""

    def __init__(self, pool: Pool, settings: CheckSettings, with_cases: bool) -> None:
        self._pool, self._settings, self._classes = pool, settings, pool.classes
        self._healthy = healthy_class(settings.classes or [], settings.healthy_class)
        self._enough_cases = with_cases and self._healthy is not None

    def _classifier(self, start: int, fit: m.Fit, matrix: np.ndarray) -> m.Classifier:
        assert fit.votes
        return m.Classifier(
            start=start,
            sums=for_sites(fit.sums),
            scale=np.ones(self._classes),
            renaming=list(range(self._classes)),
            candidate=best_renaming(fit.votes.rows).tolist(),
            matrix=matrix,
            believe="trusted",
        )

    def _begin(self) -> list[m.Classifier]:
        """The first classifier of each start."""
        anchors = [_ALL, *_anchor_ranges(self._pool.separations, bool(self._settings.trusted_sites))]
        fits = self._pool.sum(
            client.begin_starts, m.Starts(leverage=self._pool.leverage, anchors=anchors), len(anchors)
        )
        found = [self._classifier(k, fit, first_matrix(self._classes)) for k, fit in enumerate(fits.starts)]
        for classifier in found:  # a class that the anchors hardly hold keeps its weight
            classifier.scale = (found[0].masses() + 1e-9) / (classifier.masses() + 1e-9)
        return found

    def _calibrate(self, starts: list[m.Classifier], steps: int) -> None:
        for _ in range(steps):
            total = self._pool.sum(client.calibrate_scores, m.Classifiers(starts=starts), len(starts))
            for start, derivatives in zip(starts, total.starts, strict=True):
                start.matrix = calibrated(start.matrix, derivatives)
        self._calibrate_cases(starts, steps)

    def _calibrate_cases(self, starts: list[m.Classifier], steps: int) -> None:
        for _ in range(steps):
            if not self._enough_cases:
                return
            total = self._pool.sum(calibrate_cases, m.Classifiers(starts=starts), len(starts))
            cases = max(found.rows.count if found.rows else 0 for found in total.starts)
            for start, derivatives in zip(starts, total.starts, strict=True):
                start.case_calibration = next_calibration(start.case_calibration, derivatives, cases)
            self._enough_cases = starts[0].case_calibration is not None

    def _blame(self, fit: m.Fit) -> np.ndarray:
        """For each renaming, the sites that it blames, of which a trusted one outweighs all others."""
        return values(fit.blamed) + len(self._pool.sites) * values(fit.contradicted)

    def _following(self, start: m.Classifier, fit: m.Fit, rename: bool) -> m.Classifier:
        """A start's next classifier. Renaming blames the fewest sites, and then the fewest labels."""
        following = self._classifier(start.start, fit, start.matrix)
        following.case_calibration = start.case_calibration
        if rename:
            names = renamings(start.candidate)[np.lexsort((values(fit.wrong), self._blame(fit)))[0]]
            following.renaming, following.matrix = names.tolist(), start.matrix[np.ix_(names, names)]
            following.candidate = list(range(self._classes))
            if start.case_calibration is not None:
                following.case_calibration = start.case_calibration[[0, 1, *names + 2]]
        return following

    def _search(self, starts: list[m.Classifier]) -> tuple[m.Conclusion, bool]:
        """Alternate the classifier and the noise models, and return the start that explains all labels best.

        Also returns whether other names for the classes would blame fewer sites, were none of them trusted.
        """
        for number, believe in enumerate(_PASSES):
            for start in starts:  # every site is an anchor of start 0, which believes only the trusted ones
                start.believe = "trusted" if (start.start, believe) == (0, "anchors") else believe
            self._calibrate(starts, 1 if number else _FIRST_NEWTON_STEPS)
            fits = self._pool.sum(client.fit_noise_models, m.Classifiers(starts=starts), len(starts))
            found = list(zip(starts, fits.starts, strict=True))
            if number == _CHOOSE_AFTER:
                found = [max(found, key=lambda pair: pair[1].score)]
            starts = [self._following(start, fit, number in _RENAME_AFTER) for start, fit in found]
        self._calibrate(starts, 1)
        blame, unweighted = self._blame(found[0][1]), values(found[0][1].blamed)
        starts[0].candidate = found[0][0].candidate
        conclusion = m.Conclusion(classifier=starts[0], rivals=np.flatnonzero(blame <= blame[0]).tolist())
        return conclusion, unweighted.min() < unweighted[0]

    def run(self, federation: Federation) -> CheckResult:
        """Judge every site of the federation."""
        conclusion, outvoted = self._search(self._begin())
        findings = self._pool.gather(client.weigh_evidence, conclusion)
        patients, logits = by_class(findings.total.patients)[:, 0], by_class(findings.total.logits)
        evidence = {site: found.evidence for site, found in findings.each.items()}
        table = sum((found.table.rows for found in evidence.values() if found.table), np.zeros((self._classes,) * 2))
        classes, trusted = ClassFindings.of(self._pool.recorded, patients, logits, table), self._settings.trusted_sites
        judgements = judge(federation.sites, evidence, trusted, classes, federation.classes, federation._with_cases)
        # Where a judgement leaves its evidence out as misleading, the posteriors would mislead too.
        sound = {site: bool(judgements[site].evidence) for site in evidence}
        class_notes = classes.notes(federation.classes) if any(sound.values()) else []
        log_shares, calibration = np.log(conclusion.classifier.shares()), conclusion.classifier.case_calibration
        return CheckResult(
            judgements=judgements,
            allowed={site: classes.allowed() & sound[site] for site in evidence},
            notes=[*site_notes(evidence, trusted, outvoted), *class_notes, *case_notes(federation, self._settings)],
            pool=self._pool,
            rule=None if self._healthy is None else VolumeRule.of(self._healthy, log_shares, calibration),
        )


def run_check(federation: Federation, settings: CheckSettings) -> CheckResult:
    """Judge every site's labels. The sites keep their posteriors in `scratch` for the rest of the round."""
    healthy_class(federation.classes, settings.healthy_class)  # a wrong name must stop the run before the long pass
    trunk = Model(weights=trunk_weights(settings.check_backbone, federation.weights_source(settings.check_weights)))
    log.info("Label check: passing the scans through %s", settings.check_backbone)
    return over_pool(
        federation, trunk, lambda pool: _Check(pool, settings, bool(federation._with_cases)).run(federation)
    )
