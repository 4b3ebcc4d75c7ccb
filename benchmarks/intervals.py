"""How often the 95% intervals of scores pooled over three simulated sites cover the truth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

from benchmarks.support.results import Case, Row, print_table
from octfl.evaluation.cases import Answers
from octfl.evaluation.measures import differences_of, scores_of
from octfl.evaluation.measures import measure as measure_in_one_place
from octfl.evaluation.tally import Rubric, Tally, histograms, paired_moments
from octfl.models.referral import Referral

SEEDS = (4,)
STUDIES = 1000
_CLASSES = ["a", "b", "c", "healthy"]
_RUBRIC = Rubric(_CLASSES, _CLASSES, Referral(_CLASSES[:3], 0.5))
_MEASURES = {
    "accuracy": ("accuracy",),
    "balanced accuracy": ("balanced_accuracy",),
    "sensitivity": ("classes", "b", "sensitivity"),
    "specificity": ("classes", "b", "specificity"),
    "AUC": ("classes", "b", "auc"),
    "referral: sensitivity": ("referral", "sensitivity"),
    "referral: specificity": ("referral", "specificity"),
    "referral: PPV": ("referral", "ppv"),
    "referral: NPV": ("referral", "npv"),
    "referral: AUC": ("referral", "auc"),
    "Brier score": ("calibration", "brier_score"),
    "calibration error": ("calibration", "expected_calibration_error"),
    "difference in accuracy": ("differences", "accuracy"),
    "difference in AUC": ("differences", "referral", "auc"),
}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, patients in product(seeds, (120, 600)):
        yield {"patients": patients, "seed": seed}


def simulated(patients: int, rng: np.random.Generator) -> list[Answers]:
    """Two overconfident models' answers. A patient has 1 to 6 scans, whose logits' noise has a correlation of 0.6."""
    owners = np.arange(patients).repeat(rng.integers(1, 7, patients))
    labels = rng.choice(4, patients, p=[0.25, 0.2, 0.15, 0.4])[owners]
    noise = 0.6**0.5 * rng.normal(size=(patients, 4))[owners] + 0.4**0.5 * rng.normal(size=(len(owners), 4))
    logits = 1.8 * np.eye(4)[labels] + noise
    first = Answers(softmax(3 * logits, axis=1), labels, owners)
    return [first, replace(first, probabilities=softmax(3 * logits + rng.normal(0, 2, logits.shape), axis=1))]


def pooled_over_sites(models: list[Answers]) -> dict[str, Any]:
    """The first model's scores, and its `differences` from the second, from the sums of three sites."""
    sites = [[answers.select(answers.patients % 3 == site) for answers in models] for site in range(3)]
    totals = []
    for parts in zip(*sites, strict=True):
        first = np.sum([histograms(part, _RUBRIC) for part in parts], axis=0)
        totals.append([first, np.sum([histograms(part, _RUBRIC, first) for part in parts], axis=0)])
    tally = np.sum([Tally.of(site[0], _RUBRIC, totals[0], least=5).as_vector() for site in sites], axis=0)
    paired = np.sum([paired_moments(site, [_RUBRIC] * 2, totals) for site in sites], axis=0)
    return scores_of(Tally.from_vector(tally, 4), _RUBRIC) | {"differences": differences_of(paired, [_RUBRIC] * 2)}


def _in_one_place(models: list[Answers]) -> dict[str, Any]:
    paired = paired_moments(models, [_RUBRIC] * 2, [[], []])
    return measure_in_one_place(models[0], _RUBRIC) | {"differences": differences_of(paired, [_RUBRIC] * 2)}


def _estimates(scores: dict[str, Any]) -> np.ndarray:
    """Each measure's value, and the ends of its interval."""
    rows = []
    for *path, name in _MEASURES.values():
        part = scores
        for key in path:
            part = part[key]
        rows.append([part[name], *part["intervals"][name]])
    return np.array(rows)


def measure(case: Case, data: Path, scratch: Path) -> Row:
    """The truth is the score on 300,000 patients. A tenth of the studies are also scored in one place."""
    rng = np.random.default_rng(case["seed"])
    truth = _estimates(_in_one_place(simulated(300_000, rng)))[:, 0]
    covered = []
    gaps = []
    for number in range(STUDIES):
        models = simulated(case["patients"], rng)
        pooled = _estimates(pooled_over_sites(models))
        covered.append((pooled[:, 1] <= truth) & (truth <= pooled[:, 2]))
        if number % 10 == 0:
            gaps.append(np.abs(pooled - _estimates(_in_one_place(models))).max(axis=1))
    return {
        "coverage": dict(zip(_MEASURES, np.mean(covered, axis=0).tolist(), strict=True)),
        "largest_gap": dict(zip(_MEASURES, np.max(gaps, axis=0).round(6).tolist(), strict=True)),
    }


def report(rows: list[Row]) -> None:
    header = ["measure", *(f"coverage, {row['case']['patients']} patients" for row in rows), "largest gap to one place"]
    lines = [
        [
            name,
            *(f"{row['coverage'][name]:.1%}" for row in rows),
            f"{max(row['largest_gap'][name] for row in rows):.4f}",
        ]
        for name in _MEASURES
    ]
    print_table(header, lines)
