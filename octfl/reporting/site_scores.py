"""Each site's own score, the lowest of them, and what a reader must know to trust them."""

from octfl.common.text import counted
from octfl.reporting.summary import Basis, SiteScore, Summary
from octfl.reporting.wording import listed, percent

BASES: dict[Basis, str] = {
    "held_back": "held-back patients",
    "training": "its own training scans",
    "left_out": "each patient left out of the fit",
}


def site_scores(summary: Summary) -> dict[str, SiteScore]:
    """The score of each site that has one."""
    return {name: site.score for name, site in summary.sites.items() if site.score}


def lowest(scores: dict[str, SiteScore]) -> str:
    """The site with the lowest accuracy."""
    return min(scores, key=lambda name: scores[name].accuracy)


def _accuracy_with(score: SiteScore, right: int) -> float:
    """The accuracy over all of a site's scans, if the model got `right` of the withheld ones right."""
    return (score.accuracy * score.samples + right) / (score.samples + (score.withheld or 0))


def bounds(score: SiteScore) -> str:
    """The accuracies that the withheld scans allow, from all of them being wrong to all being right."""
    return f"{percent(_accuracy_with(score, 0))} to {percent(_accuracy_with(score, score.withheld or 0))}"


def _about_the_lowest(summary: Summary, scores: dict[str, SiteScore]) -> list[str]:
    worst = lowest(scores)
    score = scores[worst]
    scans = f"{score.samples:,} {score.unit}"
    scored_on = {
        "held_back": f"{scans} of patients kept out of training.",
        "training": f"{scans} that the model was trained on, so it is optimistic.",
        "left_out": f"{scans}, each judged by a model that had not seen its patient.",
    }[score.basis]
    line = f"The score at {worst} is agreement with its recorded labels and people's decisions, on {scored_on}"
    site = summary.sites[worst]
    if site.verdict != "noisy":
        return [line]
    line += " Those labels are in doubt, and a right answer disagrees with a wrong label."
    others = {name: other for name, other in scores.items() if summary.sites[name].verdict != "noisy"}
    if not others:
        return [line]
    name = lowest(others)
    return [line, f"Of the sites not in doubt, the lowest is {name}, with {percent(others[name].accuracy)}."]


def qualifications(summary: Summary) -> list[str]:
    """Say what the lowest score rests on, and how it may mislead. Some site must have a score."""
    scores = site_scores(summary)
    worst = scores[lowest(scores)]
    lines = _about_the_lowest(summary, scores)
    on_training = [name for name, score in scores.items() if score.basis == "training"]
    if on_training and worst.basis != "training":
        lines.append(f"At {listed(on_training)} the score is on training scans, so it is optimistic.")
    for name, score in scores.items():
        if score.withheld and _accuracy_with(score, 0) <= worst.accuracy:
            withheld = counted(score.withheld, "case" if score.eyes else "scan")
            lines.append(f"Counting the {withheld} that {name} withheld, its score is {bounds(score)}.")
    partial = [name for name, score in scores.items() if score.withheld is None]
    if partial:
        lines.append(f"The score at {listed(partial)} leaves out any class with too few scans to report.")
    unscored = [name for name in summary.sites if name not in scores]
    if unscored:
        lines.append(f"There is no score from {listed(unscored)}, where it may be lower.")
    return lines
