"""The words for an evaluation's scores, in the report and on the terminal."""

from collections.abc import Mapping
from typing import Any

from octfl.common.text import counted
from octfl.evaluation.scores import Basis, Evaluation
from octfl.reporting.wording import listed, percent, size_of, with_interval

Scores = Mapping[str, Any]
EVALUATION_BASES: dict[Basis, str] = {
    "held_back": "held-back patients",
    "external": "all patients; the model was not trained here",
    "left_out": "each patient left out of the fit",
    "no_record": "nobody: it has no record of whom the model saw",
}


def labelled_scores(evaluation: Evaluation) -> list[tuple[str, Scores]]:
    """The pooled scores, then each site's, then each subgroup's, with their labels."""
    pooled = [("All sites", evaluation.pooled)] if evaluation.pooled else []
    subgroups = [
        (f"{column}: {value}", scores)
        for column, by_value in evaluation.subgroups.items()
        for value, scores in by_value.items()
    ]
    return [*pooled, *evaluation.sites.items(), *subgroups]


def describe_referral(referral: Scores) -> str:
    """Say how well the model refers."""
    return (
        f"In referring {' or '.join(referral['referable'])}, its sensitivity is "
        f"{with_interval(referral, 'sensitivity')}, and its specificity {with_interval(referral, 'specificity')}."
    )


def describe_coarse_labels(scores: Scores) -> list[str]:
    """Say how each coarse label was scored."""
    return [
        f"The label {label} counts as right if the answer is {' or '.join(classes)}. Calibration leaves it out."
        for label, classes in scores["coarse_labels"].items()
    ]


def _lowest_site(evaluation: Evaluation) -> list[str]:
    sites = evaluation.sites
    if len(evaluation.bases) < 2 or not sites:
        return []
    name = min(sites, key=lambda site: sites[site]["accuracy"])
    line = f"It is lowest at {name}, with {percent(sites[name]['accuracy'])}"
    line += " on the classes that it may show." if sites[name]["partial"] else "."
    unshown = [site for site in evaluation.bases if site not in sites]
    return [line, f"There is no score from {listed(unshown)}, where it may be lower."] if unshown else [line]


def describe_evaluation(evaluation: Evaluation) -> list[str]:
    """Say what the pooled accuracy rests on, and what else a reader should know. There must be pooled scores."""
    pooled = evaluation.pooled
    assert pooled
    lines = [
        f"That is {size_of(pooled['samples'], pooled['eyes'])} of {counted(pooled['patients'], 'patient')}, against "
        "labels that may be wrong too."
    ]
    if pooled["partial"]:
        lines.append("Classes of very few patients are left out, so the score may be optimistic.")
    for site, basis in evaluation.bases.items():
        if basis == "external" and site in evaluation.sites:
            accuracy = with_interval(evaluation.sites[site], "accuracy")
            lines.append(f"At {site}, where it was not trained, it is right on {accuracy}.")
    lines += _lowest_site(evaluation)
    if pooled["unknown_classes"]:
        lines.append(f"The model lacks {listed(pooled['unknown_classes'])}, which can only count as wrong.")
    lines += describe_coarse_labels(pooled)
    if "referral" in pooled:
        lines.append(describe_referral(pooled["referral"]))
    if evaluation.comparison:
        difference = with_interval(evaluation.comparison.differences, "accuracy", "+z.1%")
        lines.append(f"Its accuracy minus that of the other model is {difference}.")
    return lines
