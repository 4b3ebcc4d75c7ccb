"""The model card of an export: what the model is, how it was made and scored, and what it is not for."""

import re
from importlib.metadata import version
from typing import Any

from octfl.common.text import counted, printable
from octfl.models.referral import REFERRAL_KEY
from octfl.models.saved import SavedModel
from octfl.models.volume_rule import RECORD_KEY
from octfl.reporting import cautions
from octfl.reporting.privacy import protections
from octfl.reporting.site_scores import BASES, site_scores
from octfl.reporting.stored import SUMMARY, read_summary
from octfl.reporting.summary import Summary
from octfl.reporting.wording import percent, size_of
from octfl.storage.files import read_mapping
from octfl.storage.versions import Version

_PREPARATIONS = {
    "retina": "White wedges are blanked, the retina is flattened and cropped, and the scan is scaled to a square.",
    "retina-mm": "As `retina`, but DICOM's pixel spacing sizes the crop.",
    "band": "White wedges are blanked, and the retina is flattened, cropped by DICOM's pixel spacing, and scaled.",
    "paper": "The scan is scaled to a square.",
}
_PERSONAL = """\
**This model is site data.** It was fitted to one site's own scans and labels, and can reveal something of them.
Share it only as that site's rules for its data allow.

"""
_CARD = """\
# Retinal OCT classifier

{personal}Classifies retinal OCT B-scans into {count} classes. **It is for research. It is not a medical device, has not
been clinically validated, and must not guide a patient's care.**

{cautions}## The model

| | |
|---|---|
| Classes, in the order of the outputs | {classes} |
| Encoder | {backbone}, {parameters:,} parameters |
| Head | {head} |
| Input | Float32 of shape (batch, 1, {shape}), from 0 to 1. Depth runs down the rows; tissue is bright. |
| Preparation | `{prepare}`. {preparation} |
| Prediction for a volume | {volumes} |
| Referral | {referral} |
| Method | {method} |
| Run | {run} |
| SHA-256 of the weights, as the run stored them | {sha256} |
| Exported by | octfl {octfl} |

## Training and scores

{training}

## Privacy

{privacy}

## Using it

{usage}

`scripts/` is a copy of octfl's own code for reading and preparing scans (Apache-2.0). It needs Python 3.11 or later,
and no octfl. Heidelberg's `.vol` and `.e2e` files need `pip install eyepy` too. For pictures that hold more than the
B-scan, give `--reading FILE`, with a line such as `crop: {{left: 496, bottom: 100}}`.

## Limits

- It gives every B-scan one of its classes, even for a disease that it never saw. The scripts give no class to a picture
  that is unlike an upright B-scan, but the network alone does.
- Accuracy can fall on another scanner, protocol or population. Test it on your own scans first.
- Its probabilities {calibration}, and its training labels may have contained errors.
"""


def _plain(text: object) -> str:
    """Escape text, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", printable(str(text)))


def description(saved: SavedModel) -> dict[str, Any]:
    """Return the fields that an export keeps of its model's record. They name no site."""
    kept = ("classes", "backbone", "head", "prepare", "image_size", "sha256", "run", "method", "personal", RECORD_KEY)
    return {key: saved.record[key] for key in (*kept, REFERRAL_KEY, "epsilon", "delta") if key in saved.record}


def _volumes(saved: SavedModel) -> str:
    rule = saved.record.get(RECORD_KEY)
    if not rule:
        return "The mean of its B-scans' probabilities."
    return (
        f"Each disease is scored on the {rule['share']:.0%} of its B-scans that show it most, and "
        f"{_plain(rule['healthy'])} on those that look least healthy."
    )


def _referral(saved: SavedModel) -> str:
    referral = saved.referral
    if not referral:
        return "It has no threshold for referral."
    return (
        f"`refer` is 1 where the probabilities of {', '.join(map(_plain, referral.referable))} add up to "
        f"{referral.threshold:.6g} or more. The threshold was chosen at the training sites, and may not suit others."
    )


def _summary(saved: SavedModel) -> Summary | None:
    """Read the summary beside the model's folder, if it is that model's."""
    path = saved.folder.resolve().parent / SUMMARY
    if saved.record.get("personal") or not path.is_file():
        return None
    run = read_mapping(path, Version.SUMMARY).get("run")
    if run is None or run != saved.record.get("run"):
        return None
    return read_summary(path)


def _privacy(saved: SavedModel, summary: Summary | None) -> str:
    lines = ["Weights can reveal something of the scans that they were trained on.", ""]
    if summary:
        for protection in protections(summary, named=False):
            status = "in force" if protection.in_force else "not in force"
            lines.append(f"- **{protection.name}: {status}.** {protection.meaning}")
    elif "epsilon" in saved.record:
        epsilon = _plain(saved.record["epsilon"])
        delta = _plain(saved.record.get("delta"))
        lines += [
            f"Its run was differentially private, with ε = {epsilon} and δ = {delta} for one patient at one site. The "
            "run's report gives the threat model and its limits. The implementation has had no outside audit."
        ]
    else:
        lines += ["No formal privacy guarantee applies."]
    return "\n".join(lines)


def _cautions(saved: SavedModel, summary: Summary | None) -> str:
    found = cautions.cautions(summary) if summary else saved.record.get(cautions.RECORD_KEY)
    if found is None and not saved.record.get("personal"):
        found = ["This model came without its run's warnings. Read the run's report before you rely on it."]
    if not found:
        return ""
    return "## Read this first\n\n" + "".join(f"- {_plain(caution)}\n" for caution in found) + "\n"


def _test_scores(summary: Summary) -> list[str]:
    if not summary.test:
        return []
    line = f"- On the central test set: accuracy {summary.test.accuracy:.1%}, macro F1 {summary.test.macro_f1:.1%}"
    detail = summary.test_detail
    if detail:
        line += f", over {size_of(detail.samples, detail.eyes)} of {counted(detail.patients, 'patient')}"
    lines = [f"{line}."]
    if summary.test_overlap:
        lines.append("  **The test set overlaps the training data, so these scores are too high.**")
    if detail:
        sensitivities = [
            f"{_plain(name)} {percent(scores.sensitivity.value if scores.sensitivity else None)} of {scores.samples}"
            for name, scores in detail.classes.items()
        ]
        lines.append(f"- Sensitivity there, by class: {', '.join(sensitivities)}.")
    return lines


def _scores_at_sites(summary: Summary) -> list[str]:
    """Give every site's own score, from the lowest up, so that no pooled figure can hide a site."""
    scores = site_scores(summary)
    lines = []
    for name in sorted(scores, key=lambda name: scores[name].accuracy):
        score = scores[name]
        line = f"  - {score.accuracy:.1%} of {score.samples:,}, on {BASES[score.basis]}"
        if score.withheld != 0:
            line += ", without classes too small to report"
        if summary.sites[name].flagged:
            line += ", at a site whose labels are in doubt"
        lines.append(f"{line}.")
    return ["- Agreement with each site's recorded labels, from the lowest up:", *lines] if lines else []


def _training(summary: Summary | None) -> str:
    if not summary:
        return "No scores came with this model. Its run's report has those of the shared model."
    sites = summary.sites.values()
    samples = sum(site.samples for site in sites)
    size = f"about {samples:,} patients" if summary.private else f"{samples:,} scans"
    lines = [
        f"- Sites: {len(sites)}, with {size} in all.",
        f"- Rounds: {summary.rounds_completed}.",
        f"- Sites flagged for doubtful labels: {sum(site.flagged for site in sites)}."
        if any(site.verdict for site in sites)
        else "- The method judged no site's labels.",
        f"- Labels changed: {sum(site.edits or 0 for site in sites):,}.",
    ]
    scores = [*_test_scores(summary), *_scores_at_sites(summary)]
    return "\n".join(lines + (scores or ["- The model was not scored."]))


def model_card(saved: SavedModel, usage: str) -> str:
    """Write the card's Markdown. `usage` says how to run the export."""
    record = saved.record
    summary = _summary(saved)
    head = saved.network.head
    head_text = f"`{head.kind}`. {head.description}"
    if head.warning:
        head_text += f" **{head.warning}**"
    calibration = "were calibrated on the training sites' patients only" if head.calibrated else "were not calibrated"
    return _CARD.format(
        personal=_PERSONAL if record.get("personal") else "",
        cautions=_cautions(saved, summary),
        count=len(saved.classes),
        classes=", ".join(map(_plain, saved.classes)),
        parameters=sum(parameter.numel() for parameter in saved.network.parameters()),
        head=head_text,
        shape=", ".join(map(str, saved.preparation.shape)),
        calibration=calibration,
        prepare=saved.preparation.mode,
        preparation=_PREPARATIONS[saved.preparation.mode],
        octfl=version("octfl"),
        training=_training(summary),
        privacy=_privacy(saved, summary),
        volumes=_volumes(saved),
        referral=_referral(saved),
        usage=usage,
        **{key: _plain(record.get(key, "unknown")) for key in ("backbone", "method", "run", "sha256")},
    )
