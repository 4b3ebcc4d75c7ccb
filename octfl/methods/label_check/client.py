"""The site's steps in the label check."""

import numpy as np
from scipy.special import rel_entr

from octfl.audit.store import NO_LABEL
from octfl.data.cases import healthy_class, members
from octfl.data.preprocess.retina import layered_and_upright
from octfl.federation.client.patients import patients_in
from octfl.federation.client.site import Site
from octfl.federation.evaluation import Model
from octfl.federation.privacy.gate import CountTable
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.scatter import Scatter
from octfl.federation.step import Step
from octfl.methods.label_check import messages as m
from octfl.methods.label_check.calibration import derivatives, label_shift
from octfl.methods.label_check.cases import Cases
from octfl.methods.label_check.classes import class_moments
from octfl.methods.label_check.familiarity import compare_with_others, separation
from octfl.methods.label_check.local_fit import LocalFit
from octfl.methods.label_check.renaming import best_renaming, blamed, renamings, wrong_labels
from octfl.methods.label_check.ridge import LeavePatientOut, power_sums, second_moments, standardised
from octfl.methods.label_check.scans import Scans
from octfl.methods.label_check.settings import CheckSettings

FIT = "label check"
"""The key of the `LocalFit` in `site.scratch`."""
_DOUBTED = 0.05
_BEYOND_THE_CUT = 0.4
_LEAST_GAIN = 5
_MOST_LOOKED_AT = 1000
_PRICE_OF_BLAME, _INFORMATION_WEIGHT = 20, 0.25


def _labelled(site: Site[CheckSettings]) -> Scans:
    numbers = np.flatnonzero(site.labels.given != NO_LABEL)
    return Scans.of(site, numbers, site.labels.given[numbers])


@Step
def count_holdings(site: Site[CheckSettings], request: Model) -> m.Holdings:
    """Pass the labelled scans through the frozen trunk, and count their patients."""
    scans = _labelled(site)
    site.scratch["features"] = site.embed(site.settings.check_backbone, request.weights, scans.numbers)
    return scans.holdings()


@Step
def sum_powers(site: Site[CheckSettings], request: Empty) -> m.Moments:
    """Report the sums that standardise the features."""
    scans = site.scratch["scans"] = _labelled(site)
    sums = power_sums(site.scratch["features"], scans.weights * scans.shared)
    return m.Moments(sums=scans.aggregate(sums), patients=scans.patients(scans.reportable(scans.one_hot)))


@Step
def embed_scans(site: Site[CheckSettings], request: Model) -> m.Moments:
    """Do both in one exchange, in a run without masks, which takes no census."""
    count_holdings.run(site, request)
    return sum_powers.run(site, Empty())


@Step
def sum_products(site: Site[CheckSettings], request: m.Standardisation) -> m.Products:
    """Standardise the features, and report as much of their second moments as may leave."""
    scans: Scans = site.scratch["scans"]
    scans.judged = request.common[scans.labels]
    x = standardised(site.scratch.pop("features"), request.mean, request.scale)
    moments, scatter = scans.share_moments(x)
    if isinstance(scatter, Scatter) and members(site.labels.cases) and len(scatter.top.weights):
        # Few patients may send few directions, but their many slices have many. The diagonal understates the next ones.
        scatter.rest.values[:-1] += _BEYOND_THE_CUT * scatter.top.weights[-1]
    moments += second_moments(x, scans.weights * ~scans.shared)
    site.scratch |= {"x": x, "moments": moments, "scatter": scatter}
    return m.Products(scatter=scatter)


@Step
def leave_patients_out(site: Site[CheckSettings], request: m.Pooled) -> m.Histograms:
    """Put the site's exact share into the pooled moments, and prepare the scores that leave each patient out."""
    scans, x, own, scatter = (site.scratch.pop(key) for key in ("scans", "x", "moments", "scatter"))
    others = request.moments - (scatter.matrix() if scatter else 0)
    ridge = LeavePatientOut(x, scans.groups, scans.weights, others + own)
    healthy = healthy_class(site.settings.classes or [], site.settings.healthy_class)
    cases = Cases(site.labels.cases[scans.numbers], scans.labels, healthy)
    fit = site.scratch[FIT] = LocalFit(scans, ridge, others, cases)
    if not scans.shared.any():
        return m.Histograms()
    gap, fit.separation_z = separation(fit, site.rng("sample"))
    fit.separation = int(m.bin_of(gap))
    return m.Histograms(
        leverage=scans.aggregate(fit.leverage_histogram()),
        separation=scans.aggregate(np.bincount([fit.separation], minlength=m.BINS)),
    )


@Step
def begin_starts(site: Site[CheckSettings], request: m.Starts) -> m.Fits:
    """Report the sums by recorded label for each start, at full weight where the site is one of its anchors."""
    fit: LocalFit = site.scratch[FIT]
    anchors = [site.trusted or low <= fit.separation <= high for low, high in request.anchors]
    return m.Fits(starts=[m.Fit(sums=sums) for sums in fit.begin(request.leverage, anchors, _DOUBTED)])


@Step
def calibrate_scores(site: Site[CheckSettings], request: m.Classifiers) -> m.AllDerivatives:
    """Report the derivatives of the calibration's loss."""
    fit: LocalFit = site.scratch[FIT]
    found = []
    weights = fit.scans.weights * fit.scans.shared * fit.scans.judged
    for classifier in request.starts:
        start, scores = fit.starts[classifier.start], fit.score(classifier)
        shift = label_shift(start.targets, fit.scans.weights, classifier.shares())
        terms = derivatives(scores, classifier.matrix, shift, start.targets, weights * (start.trust == 1))
        found.append(fit.scans.share_derivatives(*terms))
    return m.AllDerivatives(starts=found)


class _Comparison:
    """Both models of the site's labels under one classifier. Arrays have an entry for each renaming."""

    def __init__(self, site: Site[CheckSettings], classifier: m.Classifier) -> None:
        fit: LocalFit = site.scratch[FIT]
        self.start, self.logits = fit.starts[classifier.start], fit.case_logits(classifier)
        scans, self.labels = fit.scans, fit.judged_labels
        looks = self.labels.with_copied_labels(self.logits[fit.judged], fit.cases.healthy) - np.log(classifier.shares())
        self.clean, self.noisy = (self.labels.fit(looks, noisy=noisy) for noisy in (False, True))
        self.start.fit = self.noisy
        self.gain = self.noisy.log_likelihood - self.clean.log_likelihood
        self.rate = 1 - np.trace(self.noisy.counts) / self.noisy.counts.sum()
        # The renamings' totals would give away the row of a label that too few scans have.
        self.counts = self.noisy.counts * scans.one_hot[scans.shared].any(axis=0)[:, None]
        names = renamings(classifier.candidate)
        self.wrong, self.blamed = wrong_labels(self.counts, names), blamed(self.counts, names)
        # At a large site even labels that are better than the clean model expects add up to a gain.
        self.flagged = (
            self.gain > max(_LEAST_GAIN, site.settings.min_evidence) and self.rate > site.settings.min_noise_rate
        )


def _can_judge(site: Site[CheckSettings]) -> bool:
    scans: Scans = site.scratch[FIT].scans
    return patients_in(scans.groups[scans.judged]) >= max(site.min_class_count, 2)


def _score(found: _Comparison, classifier: m.Classifier, trusted: bool) -> float:
    """The site's share of the score by which the best start is chosen.

    The log-likelihood alone is too kind to a start that blurs two classes which most sites mix up, and so blames
    nobody. What the scans' looks say of their classes, as mutual information, tells against such a start.
    """
    information = found.labels.weights @ rel_entr(found.noisy.prior, classifier.shares()).sum(axis=1)
    with_matrix = 0 if trusted else max(found.gain - _PRICE_OF_BLAME, 0)
    return found.clean.log_likelihood + with_matrix + _INFORMATION_WEIGHT * information


def _fit(site: Site[CheckSettings], classifier: m.Classifier) -> m.Fit:
    fit: LocalFit = site.scratch[FIT]
    if not _can_judge(site):
        fit.case_logits(classifier)
        return m.Fit(sums=fit.believe(fit.starts[classifier.start]))
    found = _Comparison(site, classifier)
    believed = {"anchors": found.start.anchor, "trusted": False, "unflagged": not found.flagged}
    posterior = None if site.trusted or believed[classifier.believe] else found.noisy.posterior
    counts, scans = found.counts, fit.scans
    return m.Fit(
        sums=fit.believe(found.start, posterior),
        score=_score(found, classifier, site.trusted),
        blamed=scans.aggregate(found.blamed.astype(float), scans.judged),
        contradicted=scans.aggregate(found.blamed * float(site.trusted), scans.judged),
        wrong=scans.aggregate(found.wrong, scans.judged),
        votes=CountTable(rows=counts * ~blamed(counts, best_renaming(counts)[None]), patients=scans.class_patients),
    )


@Step
def fit_noise_models(site: Site[CheckSettings], request: m.Classifiers) -> m.Fits:
    """Fit both models of the labels for each start, and report the sums under the new targets."""
    return m.Fits(starts=[_fit(site, classifier) for classifier in request.starts])


@Step
def weigh_evidence(site: Site[CheckSettings], request: m.Conclusion) -> m.Findings:
    """Fit both models once more for the chosen start, and report what the verdict rests on."""
    fit: LocalFit = site.scratch[FIT]
    scans = fit.scans
    fit.starts = {request.classifier.start: fit.starts[request.classifier.start]}
    if not _can_judge(site):
        return m.Findings(evidence=m.Evidence(judged=fit.judged.sum()))
    found = _Comparison(site, request.classifier)
    recorded, posterior = fit.diagnoses()[fit.judged], found.noisy.posterior
    diagnoses = fit.diagnoses(posterior if found.flagged and not site.trusted else None)
    targets = fit.cases.targets(found.start.looks, diagnoses)
    transfer = compare_with_others(fit, request.classifier.without(found.start.sent), targets, site.rng("sample"))
    sample = np.sort(site.rng("upright").permutation(len(scans.numbers))[:_MOST_LOOKED_AT])
    shapes = layered_and_upright(site.embed.bands(scans.numbers[sample]))
    layered, upright = np.average(shapes, axis=1, weights=scans.weights[sample] ** 2)
    evidence = m.Evidence(
        judged=fit.judged.sum(),
        patients=found.labels.patients,
        gain=found.gain,
        noise_rate=found.rate,
        flagged=found.flagged,
        contested=(found.blamed[request.rivals] != found.blamed[0]).any(),
        agreement=np.average(found.noisy.prior.argmax(axis=1) == found.labels.labels, weights=found.labels.weights),
        sharpness=np.average(found.noisy.prior.max(axis=1), weights=found.labels.weights),
        layered=layered,
        upright=upright,
        separation_z=fit.separation_z,
        transfer=transfer,
        # Rounding must not withhold a row.
        table=CountTable(rows=recorded.T @ posterior * (1 + 1e-9), patients=scans.class_patients),
    )
    reportable = scans.reportable(diagnoses[fit.cases.of_scan])
    moments = class_moments(found.logits[fit.cases.of_scan], reportable * scans.weights[:, None])
    return m.Findings(
        evidence=evidence, patients=scans.patients(reportable), logits=scans.by_class(moments, reportable)
    )
