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


def qualifications(summary: Summary) -> list[str]:
    """Say what the lowest score rests on, and how it may mislead. Some site must have a score."""
    scores = site_scores(summary)
    score = scores[worst := lowest(scores)]
    scans = counted(score.samples, "scan")
    on = {
        "held_back": f"{scans} of patients kept out of training.",
        "training": f"{scans} that the model was trained on, which flatters it.",
        "left_out": f"{scans}, each judged by a model that had not seen its patient.",
    }[score.basis]
    lines = [f"The score at {worst} is against its own labels, on {on}"]
    if summary.sites[worst].verdict == "noisy":
        lines[0] += " Those labels are in doubt."
        if edits := (summary.sites[worst].edits or 0) * (score.basis != "held_back"):
            lines[0] += f" The run changed {edits:,} of them, which flatters the score."
        if others := {name: found for name, found in scores.items() if summary.sites[name].verdict != "noisy"}:
            name = lowest(others)
            lines.append(f"Of the sites not in doubt, the lowest is {name}, with {percent(others[name].accuracy)}.")
    if score.basis != "training" and (flattered := [name for name in scores if scores[name].basis == "training"]):
        lines.append(f"At {listed(flattered)} the score is on training scans, which flatters it.")
    for name, found in scores.items():
        if found.withheld and _accuracy_with(found, 0) <= score.accuracy:
            withheld = counted(found.withheld, "scan")
            lines.append(f"Counting the {withheld} that {name} withheld, its score is {bounds(found)}.")
    if partial := [name for name, found in scores.items() if found.withheld is None]:
        lines.append(f"The score at {listed(partial)} leaves out any class with too few scans to report.")
    if unscored := [name for name in summary.sites if name not in scores]:
        lines.append(f"There is no score from {listed(unscored)}, where it may be lower.")
    return lines
