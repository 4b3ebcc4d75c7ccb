"""The site's steps in the label check. They follow those of the ridge fit, in the same round."""

import numpy as np

from octfl.data.cases import healthy_class
from octfl.data.preprocess.retina import layered_and_upright
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.statistics import CountTable
from octfl.federation.step import MaskedStep
from octfl.methods.label_check.case_calibration import site_case_derivatives
from octfl.methods.label_check.classes import class_moments
from octfl.methods.label_check.messages import Beginning, Classifier, Evidence, Findings, LabelSummary, Pass
from octfl.methods.label_check.noise_model import NoiseFit
from octfl.methods.label_check.renaming import named_otherwise, vote
from octfl.methods.label_check.second_opinion import SecondOpinion
from octfl.methods.label_check.separation import LEAST_WEIGHT, first_weight
from octfl.methods.label_check.settings import CheckSettings
from octfl.methods.label_check.site_check import Models, SiteCheck
from octfl.methods.ridge.histograms import histogram_of
from octfl.methods.ridge.messages import Derivatives
from octfl.methods.ridge.site_fit import CalibrationData, SiteFit

PASSES = 8
_PASSES_OF_THE_LEADERS = 2
"""In this many first passes, the sites that lead keep their labels as targets."""
_PASSES_OF_THE_FLAGGED = 2
"""In this many last passes, only a flagged site has other targets than its labels."""
_TOTAL_WEIGHTS = (150, 300)
_LEAST_GAINS = (9, 5)
_MOST_SCANS_INSPECTED = 200
_OWN_SCANNER_FROM_SHIFT = 0.25
_EMPTIED_BELOW_SHARE = 0.1
_FEWEST_OF_A_CLASS = 5


@MaskedStep
def summarise_labels(site: Site[CheckSettings], request: Empty) -> LabelSummary:
    """Begin the check. Report the patients with each label, and how well the labels separate the scans."""
    fit = site.working(SiteFit)
    scans = fit.scans
    healthy = healthy_class(site.settings.classes or [], site.settings.healthy_class)
    check = SiteCheck(
        fit, site.labels.allowed[scans.numbers], site.labels.cases[scans.numbers], healthy, site.rng("shuffle")
    )
    site.set_working(check)
    if not scans.shared.any():
        return LabelSummary()
    reportable = scans.reportable(check.recorded)
    return LabelSummary(
        patients=scans.patients_by_class(reportable),
        weights=scans.by_class((scans.weights @ reportable)[:, None], reportable),
        separation=scans.aggregate(histogram_of(np.array([check.separation]))),
    )


@MaskedStep
def sum_labels(site: Site[CheckSettings], request: Beginning) -> Pass:
    """Report the class sums by recorded label. Trusted sites lead, or else those whose labels separate best."""
    check = site.working(SiteCheck)
    weight = first_weight(check.separation, request.separation)
    if site.settings.trusted_sites:
        weight = 1 if site.trusted else LEAST_WEIGHT
    check.begin(request, weight)
    return Pass(**dict(check.summed.reply()))


def _is_flagged(check: SiteCheck, models: Models, settings: CheckSettings) -> bool:
    """Whether both the gain and the rate pass their thresholds. At a large site, a tiny rate gives a large gain.

    A classifier of few patients makes mistakes that its calibration has not learnt, so it must show a larger gain.
    """
    least_gain = max(float(np.interp(check.fit.total_weight, _TOTAL_WEIGHTS, _LEAST_GAINS)), settings.min_evidence)
    return models.gain > least_gain and models.noisy.noise_rate > settings.min_noise_rate


def _is_doubted(site: Site[CheckSettings], check: SiteCheck, models: Models, number: int) -> bool:
    """Whether the pass of that `number` learns from the noisy model's posteriors here, and not from the labels."""
    if site.trusted or (check.leads and number < _PASSES_OF_THE_LEADERS):
        return False
    if number >= PASSES - _PASSES_OF_THE_FLAGGED:
        return _is_flagged(check, models, site.settings)
    return models.gain > 0 and models.noisy.noise_rate > site.settings.min_noise_rate


def _derivatives(check: SiteCheck, classifier: Classifier, model: NoiseFit) -> Derivatives:
    """The derivatives of the calibration loss under one model of the labels, with the site's biases left free."""
    targets = check.targets(check.diagnoses(model.explained))
    explained = np.maximum(targets.sum(axis=1), 1e-12)
    data = CalibrationData(
        targets=targets / explained[:, None],
        weights=check.scans.weights * check.judged_scans * explained,
        biases=check.cases.slice_biases(targets, model.parameters) - classifier.log_shares(),
        bias_precision=None if check.cases.volumes else check.bias_precision,  # the biases of cases do not follow M
    )
    return check.fit.derivatives(check.scores, classifier.matrix, data)


@MaskedStep
def fit_noise_models(site: Site[CheckSettings], request: Classifier) -> Pass:
    """Fit both models of the labels, and report the site's share of the next classifier."""
    check = site.working(SiteCheck)
    check.classify(request)
    models = check.models
    doubted = models is not None and _is_doubted(site, check, models, request.number)
    diagnoses = check.diagnoses(models.noisy.posterior if models and doubted else None)
    check.summed = check.fit.sum_targets(check.targets(diagnoses))
    if models is None:
        return Pass(**dict(check.summed.reply()))

    shared_labels = check.allowed[check.scans.shared].any(axis=0)
    votes = vote(models.noisy.counts * shared_labels[:, None], site.trusted)
    return Pass(
        **dict(check.summed.reply()),
        unsettled=doubted or bool(check.cases.volumes) or bool(site.labels.coarse.any()),
        votes=check.scans.aggregate(votes, check.judged_scans),
        derivatives=_derivatives(check, request, models.noisy if doubted else models.clean),
        case_derivatives=site_case_derivatives(check, request, diagnoses),
    )


def _layered_and_upright_shares(site: Site[CheckSettings], check: SiteCheck) -> np.ndarray:
    """The shares of a sample of scans that look like B-scans, and like upright ones. Each patient counts once."""
    scans = check.scans
    sample = np.sort(site.rng("upright").permutation(len(scans.numbers))[:_MOST_SCANS_INSPECTED])
    tests = layered_and_upright(site.embed.bands(scans.numbers[sample]))
    return np.average(tests, axis=1, weights=scans.weights[sample] ** 2)


def _disputed_classes(check: SiteCheck, others: SecondOpinion, noisy: NoiseFit, flagged: bool) -> np.ndarray:
    """The classes that the site names otherwise than the others do, in its labels or in their corrections, (C,).

    Labels that are mostly wrong can be corrected from the other sites' scans, unless the site has its own scanner.
    """
    in_labels = others.reversed_classes(check.recorded == 1)
    if not flagged:
        return in_labels
    in_corrections = others.reversed_classes(check.diagnoses(noisy.posterior)[check.cases.of_scan])
    has_own_scanner = check.shift > _OWN_SCANNER_FROM_SHIFT
    return named_otherwise(noisy.counts) | in_corrections | (in_labels & has_own_scanner)


def _empties_a_class(check: SiteCheck, table: np.ndarray) -> bool:
    """Whether hardly any scan would be left in a class that the site has recorded for several patients."""
    emptied = table.sum(axis=0) < _EMPTIED_BELOW_SHARE * table.sum(axis=1)
    return bool((emptied & (check.class_patients >= _FEWEST_OF_A_CLASS)).any())


@MaskedStep
def weigh_evidence(site: Site[CheckSettings], request: Classifier) -> Findings:
    """Fit both models under the last classifier, and report what the verdict rests on."""
    check = site.working(SiteCheck)
    check.classify(request)
    models = check.models
    labels = check.labels
    if models is None or labels is None:
        return Findings(evidence=Evidence(judged=check.judged_cases.sum()))

    scans = check.scans
    noisy = models.noisy
    flagged = _is_flagged(check, models, site.settings)
    table = labels.table(noisy.posterior)
    others = SecondOpinion(check, request)
    disputed = _disputed_classes(check, others, noisy, flagged)
    has_no_peer = check.shift > _OWN_SCANNER_FROM_SHIFT or len(site.summed_with) < 2
    unsupported = others.doubts_corrections(check.diagnoses(noisy.posterior)[check.cases.of_scan], table)
    predicts_label = labels.allowed[np.arange(len(noisy.prior)), noisy.prior.argmax(axis=1)]
    layered, upright = _layered_and_upright_shares(site, check)
    evidence = Evidence(
        judged=check.judged_cases.sum(),
        patients=labels.patients,
        gain=models.gain,
        noise_rate=noisy.noise_rate,
        flagged=flagged,
        implausible=has_no_peer and (unsupported or _empties_a_class(check, table)),
        agreement=np.average(predicts_label, weights=labels.weights),
        sharpness=np.average(noisy.prior.max(axis=1), weights=labels.weights),
        layered=layered,
        upright=upright,
        separation_z=check.separation_z,
        leverage=check.fit.regression.leverage.mean(),
        disputed=scans.aggregate(disputed.astype(float), check.judged_scans),
        # The factor keeps rounding from taking a row's total just below `min_class_count`.
        table=CountTable(rows=table * (1 + 1e-9), patients=check.class_patients),
    )

    diagnoses = check.diagnoses(noisy.posterior if flagged and not site.trusted else None)
    reportable = scans.reportable(diagnoses[check.cases.of_scan])
    moments = class_moments(check.logits[check.cases.of_scan], reportable * scans.weights[:, None])
    return Findings(
        evidence=evidence,
        patients=scans.patients_by_class(reportable),
        logit_moments=scans.by_class(moments, reportable),
    )


STEPS = (summarise_labels, sum_labels, fit_noise_models, weigh_evidence)
