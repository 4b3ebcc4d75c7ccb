"""`summary.json` and `progress.json` of format 1."""

from typing import Any

_PRIVACY_OF_0_1 = {"secure_aggregation": False, "epsilon": None, "delta": None, "small_groups_by": "scans"}
_EDITS_COUNTED = (
    "This run is from an earlier release, in which a site's own score counted the method's edits as its labels. "
    "That inflates the agreement at sites with edits."
)


def _with_score(site: Any) -> Any:
    """Give a site that has only held-back counts a score from them."""
    if not isinstance(site, dict) or site.get("score") or not isinstance(site.get("held_back"), dict):
        return site
    held_back = site["held_back"]
    score = {
        "basis": "held_back",
        "accuracy": held_back.get("accuracy"),
        "samples": held_back.get("samples", 0),
        "withheld": None,
        "confusion": held_back.get("confusion", []),
    }
    return site | {"score": score}


def _score_counts_edits(site: Any) -> bool:
    if not isinstance(site, dict) or not isinstance(site.get("score"), dict):
        return False
    return bool(site.get("edits")) and site["score"].get("basis") != "held_back"


def upgrade_1_to_2(summary: dict[str, Any]) -> dict[str, Any]:
    """State what format 1 left to the reader. Anything damaged stays as it is, for the reader to name."""
    summary = dict(summary)
    unused_settings = summary.pop("unused_settings", None)
    summary["trains_in_rounds"] = not (isinstance(unused_settings, list) and "rounds" in unused_settings)
    summary["privacy"] = summary.get("privacy") or _PRIVACY_OF_0_1
    if isinstance(summary.get("sites"), dict):
        summary["sites"] = {name: _with_score(site) for name, site in summary["sites"].items()}
        if any(map(_score_counts_edits, summary["sites"].values())) and isinstance(summary.get("notes"), list):
            summary["notes"] = [*summary["notes"], _EDITS_COUNTED]
    return summary
