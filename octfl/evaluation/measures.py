"""A model's measures, from its tally. `octfl evaluate`, the job `evaluate` and every run's summary get theirs here."""

from typing import Any

import numpy as np

from octfl.evaluation.calibration import CONFIDENCE_BINS, calibration_error
from octfl.evaluation.cases import Answers
from octfl.evaluation.intervals import cases_in, difference, estimate, mean_of, patients_behind
from octfl.evaluation.scores import ClassScores, DetailedScores, Estimate
from octfl.evaluation.tally import REFERRAL, ROC_STEPS, Measure, Rubric, Tally, measures
from octfl.models.referral import Referral

Estimates = dict[Measure, Estimate | None]
_RATES = ("sensitivity", "specificity", "auc")
_NEVER_PREDICTED = {"sensitivity": Estimate(value=0, low=0, high=0), "specificity": None, "auc": None}


def _without_one_sided_auc(estimates: Estimates) -> Estimates:
    """AUC needs negative cases too, which is when specificity is defined."""
    return {
        (name, subject): None if name == "auc" and not estimates["specificity", subject] else found
        for (name, subject), found in estimates.items()
    }


def _estimates(tally: Tally) -> Estimates:
    names = measures(len(tally.confusion))
    return _without_one_sided_auc(dict(zip(names, map(estimate, tally.moments), strict=True)))


def _of(subject: int | str, estimates: Estimates, names: tuple[str, ...] = _RATES) -> dict[str, Estimate | None]:
    return {name: estimates[name, subject] for name in names}


def _as_json(**estimates: Estimate | None) -> dict[str, Any]:
    """Each measure as a number or None, and their intervals apart."""
    values = {name: e.value if e else None for name, e in estimates.items()}
    intervals = {name: [e.low, e.high] if e and e.low is not None else None for name, e in estimates.items()}
    return values | {"intervals": intervals}


def _brier_score(estimates: Estimates) -> Estimate | None:
    """The mean squared distance from the one-hot label, from 0 to 2."""
    half = estimates["half_brier_score", None]
    return half and Estimate(value=2 * half.value, low=half.low and 2 * half.low, high=half.high and 2 * half.high)


def _calibration(tally: Tally, estimates: Estimates) -> dict[str, Any]:
    moments = dict(zip(estimates, tally.moments, strict=True))
    bins: list[dict[str, Any]] = []
    gaps = -tally.confidence
    for number in range(CONFIDENCE_BINS):
        samples = cases_in(moments["reliability", number])
        accuracy = estimates["reliability", number]
        if accuracy:
            gaps[number] += accuracy.value * samples
            bins.append(
                {
                    "low": number / CONFIDENCE_BINS,
                    "high": (number + 1) / CONFIDENCE_BINS,
                    "samples": samples,
                    "confidence": float(tally.confidence[number] / samples),
                    **_as_json(accuracy=accuracy),
                }
            )
    overall = moments["half_brier_score", None]
    error = None
    if bins:
        error = calibration_error(gaps, tally.gap_products, cases_in(overall), patients_behind(overall))
    return {**_as_json(expected_calibration_error=error, brier_score=_brier_score(estimates)), "reliability": bins}


def _referral(tally: Tally, estimates: Estimates, referral: Referral) -> dict[str, Any]:
    """The referral's measures. `roc` holds the sensitivity at each specificity from 100% down to 0, in steps of 1%."""
    roc = None
    if estimates["auc", REFERRAL]:
        roc = (tally.roc[::-1].cumsum() / tally.roc.sum()).round(6).tolist()
        assert len(roc) == ROC_STEPS + 1
    return {
        "referable": referral.referable,
        "threshold": referral.threshold,
        "target_sensitivity": referral.target_sensitivity,
        **_as_json(**_of(REFERRAL, estimates, (*_RATES, "ppv", "npv"))),
        "roc": roc,
    }


def scores_of(tally: Tally, rubric: Rubric) -> dict[str, Any]:
    """All the measures of a tally that has some cases, as `octfl evaluate --json` prints them.

    The keys on what was not scored are there for the caller to fill.
    """
    estimates = _estimates(tally)
    table = tally.confusion.round().astype(int)
    numbers = {name: c for c, name in enumerate(rubric.classes)}
    others = sorted(name for name, c in numbers.items() if name not in rubric.known and table[c].any())
    coarse = [name for name in others if rubric.answerable[numbers[name]]]
    unknown = [name for name in others if name not in coarse]
    rates = {name: _of(numbers[name], estimates) for name in [*rubric.known, *coarse]}
    rates |= dict.fromkeys(unknown, _NEVER_PREDICTED)
    sensitivities = [found["sensitivity"] for found in rates.values() if found["sensitivity"]]
    scores = {
        "unit": "volume" if tally.eyes else "scan",
        "samples": int(table.sum()),
        "eyes": round(float(tally.eyes)),
        "patients": round(tally.patients[-1]),
        **_as_json(
            accuracy=estimates["accuracy", None],
            balanced_accuracy=mean_of(sensitivities),
            accuracy_on_known_classes=estimates["accuracy_on_known_classes", None],
        ),
        "classes": {
            name: {
                "samples": int(table[numbers[name]].sum()),
                "patients": round(tally.patients[numbers[name]]),
                **_as_json(**found),
            }
            for name, found in rates.items()
        },
        "unknown_classes": unknown,
        "coarse_labels": {name: rubric.class_map.classes_of(name) for name in coarse},
        "confusion": {
            label: {name: int(table[numbers[label], numbers[name]]) for name in rubric.known} for label in rates
        },
        "calibration": _calibration(tally, estimates),
    }
    if rubric.referral:
        scores["referral"] = _referral(tally, estimates, rubric.referral)
    return scores | {"unlabelled": 0, "mixed_volumes": [], "left_out": {}, "partial": False, "notes": []}


def measure(answers: Answers, rubric: Rubric) -> dict[str, Any]:
    """The `scores_of` some cases that are all in one place."""
    return scores_of(Tally.of(answers, rubric), rubric)


def differences_of(paired: np.ndarray, rubrics: list[Rubric]) -> dict[str, Any]:
    """One model's measures minus another's, from their `paired_moments`. A class must be known to both."""
    classes = rubrics[0].classes
    estimates = _without_one_sided_auc(dict(zip(measures(len(classes)), map(difference, paired), strict=True)))
    shared = [name for name in rubrics[0].known if name in rubrics[1].known]
    found = _as_json(accuracy=estimates["accuracy", None], brier_score=_brier_score(estimates))
    found["classes"] = {name: _as_json(**_of(classes.index(name), estimates)) for name in shared}
    if any(_of(REFERRAL, estimates).values()):
        found["referral"] = _as_json(**_of(REFERRAL, estimates))
    return found


def by_class(answers: Answers, classes: list[str]) -> DetailedScores:
    """Estimate the accuracy, and score each of the model's `classes` against the rest."""
    tally = Tally.of(answers, Rubric(classes, classes))
    estimates = _estimates(tally)
    accuracy = estimates["accuracy", None]
    assert accuracy is not None
    return DetailedScores(
        samples=len(answers.labels),
        eyes=answers.eyes,
        patients=tally.patients[-1],
        accuracy=accuracy,
        classes={
            name: ClassScores(samples=tally.confusion[c].sum(), patients=tally.patients[c], **_of(c, estimates))
            for c, name in enumerate(classes)
        },
    )
