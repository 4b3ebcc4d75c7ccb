"""The site's steps in the label check. They follow those of the ridge fit, in the same round."""

import numpy as np
from scipy.special import rel_entr

from octfl.data.cases import healthy_class
from octfl.data.preprocess.retina import layered_and_upright
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.statistics import CountTable
from octfl.federation.step import MaskedStep
from octfl.methods.label_check.cases import Cases
from octfl.methods.label_check.classes import class_moments
from octfl.methods.label_check.messages import (
    Classifier,
    Classifiers,
    Conclusion,
    Evidence,
    Findings,
    LabelSummary,
    StartDerivatives,
    StartFit,
    StartFits,
    Starts,
)
from octfl.methods.label_check.renaming import best_renaming, blamed, renamings, wrong_labels
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.label_check.similarity import class_separation, transfer_from_other_sites
from octfl.methods.label_check.site_check import SiteCheck
from octfl.methods.ridge.calibration import label_shift
from octfl.methods.ridge.histograms import bin_of, histogram_of
from octfl.methods.ridge.site_fit import CalibrationData, SiteFit

_LEAST_GAIN = 5
_MOST_SCANS_INSPECTED = 1000
_PENALTY_FOR_NOISE_MATRIX = 20
_INFORMATION_WEIGHT = 0.25


@MaskedStep
def summarise_labels(site: Site[CheckSettings], request: Empty) -> LabelSummary:
    """Begin the check. Report the patients with each label, and how well the labels separate the scans."""
    fit = site.working(SiteFit)
    scans = fit.scans
    labels = site.labels.given[scans.numbers]
    healthy = healthy_class(site.settings.classes or [], site.settings.healthy_class)
    check = SiteCheck(fit, labels, site.classes, Cases(site.labels.cases[scans.numbers], labels, healthy))
    site.set_working(check)
    if not scans.shared.any():
        return LabelSummary()
    separation, check.separation_z = class_separation(check, site.rng("sample"))
    check.separation_bin = int(bin_of(separation))
    return LabelSummary(
        patients=scans.patients_by_class(scans.reportable(check.one_hot)),
        separation=scans.aggregate(histogram_of(np.array([separation]))),
    )


@MaskedStep
def begin_starts(site: Site[CheckSettings], request: Starts) -> StartFits:
    """Report the class sums by recorded label for each start, at full weight where the site is an anchor."""
    check = site.working(SiteCheck)
    check.begin(request, site.trusted)
    return StartFits(starts=[StartFit(**dict(start.summed.reply())) for start in check.starts.values()])


@MaskedStep
def calibrate_scores(site: Site[CheckSettings], request: Classifiers) -> StartDerivatives:
    """Report the derivatives of the calibration loss for each start."""
    check = site.working(SiteCheck)
    derivatives = []
    for classifier in request.starts:
        scores = check.scores(classifier)
        start = check.starts[classifier.start]
        data = CalibrationData(
            targets=start.targets,
            weights=check.scans.weights * check.judged_scans * start.full_weight,
            biases=label_shift(start.targets, check.scans.weights, classifier.class_shares()),
        )
        derivatives.append(check.fit.derivatives(scores, classifier.matrix, data))
    return StartDerivatives(starts=derivatives)


class _ModelComparison:
    """The clean and the noisy model of the site's labels, fitted under one classifier.

    Attributes:
        logits: Shape (K, C). The cases' logits.
        gain: The noisy model's log-likelihood, less the clean model's.
        noise_rate: The noisy model's share of wrong labels.
        flagged: Whether both pass their thresholds. At a large site, a tiny rate can add up to a large gain.
        counts: Shape (C, C). The expected counts by label and class. Rows of labels that are not shared are zero,
            since the renamings' totals would give them away.
        wrong: The number of wrong labels under each renaming.
        blamed: Whether each renaming leaves the site with many wrong labels.
    """

    def __init__(self, check: SiteCheck, classifier: Classifier, settings: CheckSettings) -> None:
        labels = check.judged_labels
        self.logits = check.classify(classifier)
        judged_logits = labels.pool_copied_labels(self.logits[check.judged_cases], check.cases.healthy)
        log_likelihoods = judged_logits - np.log(classifier.class_shares())
        self.clean = labels.fit(log_likelihoods, noisy=False)
        self.noisy = labels.fit(log_likelihoods, noisy=True)
        check.starts[classifier.start].noise_fit = self.noisy

        self.gain = self.noisy.log_likelihood - self.clean.log_likelihood
        self.noise_rate = 1 - np.trace(self.noisy.counts) / self.noisy.counts.sum()
        self.flagged = self.gain > max(_LEAST_GAIN, settings.min_evidence) and self.noise_rate > settings.min_noise_rate

        shared_labels = check.one_hot[check.scans.shared].any(axis=0)
        self.counts = self.noisy.counts * shared_labels[:, None]
        tried = renamings(classifier.candidate)
        self.wrong = wrong_labels(self.counts, tried)
        self.blamed = blamed(self.counts, tried)


def _has_enough_patients(check: SiteCheck) -> bool:
    return patients_in(check.scans.groups[check.judged_scans]) >= max(check.scans.min_class_count, 2)


def _start_score(check: SiteCheck, models: _ModelComparison, classifier: Classifier, trusted: bool) -> float:
    """The site's share of the score by which the best start is chosen.

    The log-likelihood alone favours a start that merges two classes which most sites mix up, and so blames nobody.
    The mutual information between scans and classes counts against such a start.
    """
    divergences = rel_entr(models.noisy.prior, classifier.class_shares()).sum(axis=1)
    information = check.judged_labels.weights @ divergences
    penalised_gain = 0 if trusted else max(models.gain - _PENALTY_FOR_NOISE_MATRIX, 0)
    return models.clean.log_likelihood + penalised_gain + _INFORMATION_WEIGHT * information


def _fit_start(site: Site[CheckSettings], classifier: Classifier) -> StartFit:
    check = site.working(SiteCheck)
    start = check.starts[classifier.start]
    if not _has_enough_patients(check):
        check.classify(classifier)
        check.update_targets(start)
        return StartFit(**dict(start.summed.reply()))

    models = _ModelComparison(check, classifier, site.settings)
    believed = (
        site.trusted
        or (classifier.believe == "anchors" and start.anchor)
        or (classifier.believe == "unflagged" and not models.flagged)
    )
    check.update_targets(start, None if believed else models.noisy.posterior)

    blamed_at_best = blamed(models.counts, best_renaming(models.counts)[None])
    return StartFit(
        **dict(start.summed.reply()),
        score=_start_score(check, models, classifier, site.trusted),
        blamed=check.scans.aggregate(models.blamed.astype(float), check.judged_scans),
        contradicted=check.scans.aggregate(models.blamed * float(site.trusted), check.judged_scans),
        wrong=check.scans.aggregate(models.wrong, check.judged_scans),
        votes=CountTable(rows=models.counts * ~blamed_at_best, patients=check.class_patients),
    )


@MaskedStep
def fit_noise_models(site: Site[CheckSettings], request: Classifiers) -> StartFits:
    """Fit both models of the labels for each start, and report the class sums under the new targets."""
    return StartFits(starts=[_fit_start(site, classifier) for classifier in request.starts])


def _layered_and_upright_shares(site: Site[CheckSettings], check: SiteCheck) -> np.ndarray:
    """The shares of a sample of scans that look like B-scans, and like upright ones. Each patient counts once."""
    scans = check.scans
    sample = np.sort(site.rng("upright").permutation(len(scans.numbers))[:_MOST_SCANS_INSPECTED])
    tests = layered_and_upright(site.embed.bands(scans.numbers[sample]))
    return np.average(tests, axis=1, weights=scans.weights[sample] ** 2)


@MaskedStep
def weigh_evidence(site: Site[CheckSettings], request: Conclusion) -> Findings:
    """Fit both models once more for the chosen start, and report what the verdict rests on."""
    check = site.working(SiteCheck)
    start = check.starts[request.classifier.start]
    check.starts = {request.classifier.start: start}
    if not _has_enough_patients(check):
        return Findings(evidence=Evidence(judged=check.judged_cases.sum()))

    models = _ModelComparison(check, request.classifier, site.settings)
    posterior = models.noisy.posterior
    diagnoses = check.diagnoses(posterior if models.flagged and not site.trusted else None)
    targets = check.cases.targets(start.class_log_likelihoods, diagnoses)
    other_sums = request.classifier.unsealed_sums() - start.summed.sent
    has_peers = len(site.summed_with) > 1
    layered, upright = _layered_and_upright_shares(site, check)
    labels = check.judged_labels
    table = check.diagnoses()[check.judged_cases].T @ posterior
    evidence = Evidence(
        judged=check.judged_cases.sum(),
        patients=labels.patients,
        gain=models.gain,
        noise_rate=models.noise_rate,
        flagged=models.flagged,
        contested=(models.blamed[request.rivals] != models.blamed[0]).any(),
        agreement=np.average(models.noisy.prior.argmax(axis=1) == labels.labels, weights=labels.weights),
        sharpness=np.average(models.noisy.prior.max(axis=1), weights=labels.weights),
        layered=layered,
        upright=upright,
        separation_z=check.separation_z,
        transfer=transfer_from_other_sites(check, other_sums, targets, site.rng("sample")) if has_peers else None,
        # The factor keeps rounding from taking a row's total just below `min_class_count`.
        table=CountTable(rows=table * (1 + 1e-9), patients=check.class_patients),
    )

    scans = check.scans
    reportable = scans.reportable(diagnoses[check.cases.of_scan])
    moments = class_moments(models.logits[check.cases.of_scan], reportable * scans.weights[:, None])
    return Findings(
        evidence=evidence,
        patients=scans.patients_by_class(reportable),
        logit_moments=scans.by_class(moments, reportable),
    )


STEPS = (summarise_labels, begin_starts, calibrate_scores, fit_noise_models, weigh_evidence)
