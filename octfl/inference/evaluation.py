"""`octfl evaluate`: a trained model's scores on labelled scans."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import counted, fold, some
from octfl.data.cases import patient_groups
from octfl.data.records import Scan, patient_numbers
from octfl.data.splits import own_test_set
from octfl.evaluation.cases import Answers
from octfl.evaluation.measures import measure
from octfl.evaluation.tally import Rubric
from octfl.inference.prediction import cases_as_volumes, classify, open_model, volume_rule
from octfl.inference.results import group_scans
from octfl.inference.scans import PreparedScans
from octfl.models.saved import SavedModel
from octfl.models.volume_rule import volume_probabilities
from octfl.reporting.evaluation import describe_coarse_labels
from octfl.reporting.wording import listed

_MAP_IT = "map it under 'spellings' in the file given to --reading"


@dataclass(frozen=True)
class _Sample:
    """A scan or volume: the numbers of its scans, and the classes that they are labelled with."""

    name: str
    scans: list[int]
    labels: set[str]


def _spelling(labels: Iterable[str], saved: SavedModel) -> dict[str, str]:
    """The name that each label is scored under, by the model's `class_map` and in its spelling."""
    class_map = saved.class_map
    folded = {fold(name): name for name in saved.classes}
    names = {label: class_map.scored_as(label) for label in labels}
    return {label: folded.get(fold(name), name) for label, name in names.items() if name}


def _rubric(saved: SavedModel, names: Iterable[str]) -> Rubric:
    """Judge by the model's classes, the other `names` that occur, and the classes of those that are coarse labels."""
    class_map = saved.class_map
    others = {fold(name): name for label in sorted(names) for name in [*class_map.classes_of(label), label]}
    known = set(map(fold, saved.classes))
    unknown = sorted(name for key, name in others.items() if key not in known)
    return Rubric([*saved.classes, *unknown], saved.classes, saved.referral, class_map)


def _samples(scans: list[Scan], spelling: Mapping[str, str], *, per_volume: bool, healthy: str | None) -> list[_Sample]:
    """Gather the scans into samples, in the order of `predict`'s rows. A finding outranks `healthy`."""
    samples = []
    for row in group_scans(scans, per_volume=per_volume):
        recorded = (scans[i].label for i in row.scans)
        labels = {spelling[label] for label in recorded if label and label in spelling}
        findings = labels - {healthy}
        samples.append(_Sample(row.file, row.scans, findings or labels))
    return samples


def _mixed(volumes: list[str], healthy: str | None) -> str:
    remedy = "Give each volume one label" + ("." if healthy else ", or pass --healthy so that a finding outranks it.")
    return (
        f"Not scored, since their scans' labels disagree: {counted(len(volumes), 'volume')} ({some(volumes)}). {remedy}"
    )


def _require_something(data: Path, samples: list[_Sample], saved: SavedModel, healthy: str | None) -> None:
    held = sorted({label for sample in samples for label in sample.labels})
    if not held:
        raise InputError(
            f"{data} has no labelled scan. Put its scans in class folders, add labels.csv, or name a table with "
            "--labels. 'octfl predict' needs no labels."
        )
    known = saved.classes
    rubric = _rubric(saved, held)
    if not rubric.answerable[np.isin(rubric.classes, held)].any():
        raise InputError(
            f"The model knows none of the labels in {data} ({some(held)}). Its classes are {', '.join(known)}. If the "
            f"folders are not classes, add labels.csv. If a class has another name, {_MAP_IT}."
        )
    if all(len(sample.labels) != 1 for sample in samples):
        mixed = [sample.name for sample in samples if sample.labels]
        raise InputError(f"{data} has no volume with one label. {_mixed(mixed, healthy)}")


def _notes_on_classes(found: Mapping[str, Any], spelling: Mapping[str, str]) -> Iterator[str]:
    unit = found["unit"]
    sizes = {name: scores["samples"] for name, scores in found["classes"].items()}
    unknown = found["unknown_classes"]
    if unknown:
        yield (
            f"The model does not know {listed(unknown)}, so {counted(sum(sizes[name] for name in unknown), unit)} can "
            f"only count as wrong. If one is a class of the model's under another name, {_MAP_IT}."
        )
    respelled = [f"'{label}' as {name}" for label, name in spelling.items() if label != name]
    if respelled:
        yield f"Labels were read in the model's terms: {listed(respelled)}."
    yield from describe_coarse_labels(found)
    absent = [name for name, size in sizes.items() if not size]
    if absent:
        yield f"There is no {unit} of {listed(absent)}. Balanced accuracy covers only the classes that occur."
    present = [name for name, size in sizes.items() if size]
    if len(present) == 1:
        yield f"Every {unit} is {present[0]}, so a model that always said so would score 100%. AUC needs two classes."


def _notes_on_scans(
    found: Mapping[str, Any], scans: list[Scan], spelling: Mapping[str, str], healthy: str | None
) -> Iterator[str]:
    if found["unlabelled"]:
        mapped_to_null = sorted({scan.label for scan in scans if scan.label} - spelling.keys())
        others = f", or one that the model's 'class_map' leaves out ({some(mapped_to_null)})" if mapped_to_null else ""
        yield f"Not scored, since they have no label{others}: {counted(found['unlabelled'], found['unit'])}."
    if found["mixed_volumes"]:
        yield _mixed(found["mixed_volumes"], healthy)
    labelled = [scan for scan in scans if scan.label in spelling]
    alone = sum(not scan.volume for scan in labelled)
    inherited = sum(bool(scan.volume and scan.inherited) for scan in labelled)
    if found["unit"] == "volume":
        if alone:
            yield f"In no volume, and so scored alone: {counted(alone, 'scan')}."
    elif inherited:
        yield (
            f"{counted(inherited, 'scan')} took the label of a whole volume, though many scans of a diseased eye look "
            "healthy. --per-volume scores each volume once."
        )
    without_id = sum(scan.patient is None for scan in labelled)
    if without_id:
        yield (
            f"{counted(without_id, 'scan')} had no patient id, so each volume or picture counts as a patient. If some "
            "share a patient, the intervals are too narrow."
        )


def _keep_test_set(prepared: PreparedScans) -> list[str]:
    """Of data that came already split, keep the test set alone. Returns notes on what that leaves out, or cannot."""
    scans = prepared.inventory.scans
    in_test_set = own_test_set(scans)
    if in_test_set.all() or not in_test_set.any():
        return []
    groups = patient_groups(scans)
    shared = np.intersect1d(groups[in_test_set], groups[~in_test_set])
    prepared.keep(in_test_set)
    notes = [
        f"Not scored, since they are outside the data's own test set: {counted(int((~in_test_set).sum()), 'scan')}."
    ]
    if len(shared):
        notes.append(f"{counted(len(shared), 'patient')} of the test set also had scans outside it.")
    return notes


def evaluate(
    model: str | PathLike[str],
    data: str | PathLike[str],
    *,
    labels: str | PathLike[str] | None = None,
    per_volume: bool = False,
    healthy: str | None = None,
    device: str = "auto",
    reading: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """Score a model against the labels of some scans, with 95% intervals by patient.

    The labels are read by the `class_map` that the model was trained with.

    Args:
        model: A run's folder, or a model folder.
        data: Class folders, or any tree with a label table. If it is split, only its test set is scored.
        labels: The label table, if it is not `labels.csv` in `data`.
        per_volume: Score one answer for each volume, as `predict` gives it, instead of one for each scan.
        healthy: With `per_volume`, the class that means no disease. A volume is then judged by its three least healthy
            scans, and one whose scans are labelled with this class and one other has the other as its label.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        reading: A YAML file of reading options, such as spellings or a crop, or a hospital's `site.yaml`.

    Returns:
        What `octfl evaluate --json` prints: `samples`, `patients`, `accuracy`, `balanced_accuracy`, `classes` with each
        one's `sensitivity`, `specificity` and `auc`, `confusion`, `calibration`, `notes`, and `referral` if the model
        has a threshold for that. A measure is a number, or None where it is undefined; its interval is under
        `intervals` beside it.

    Raises:
        InputError: There is no usable model, or no readable scan has a label that the model knows.
    """
    saved, compute = open_model(model, device, per_volume=per_volume, healthy=healthy)
    prepared = PreparedScans(Path(data), saved.preparation, reading, labelled=True, labels=labels)
    split_notes = _keep_test_set(prepared)
    inventory = prepared.inventory
    scans = inventory.scans
    spelling = _spelling(inventory.class_counts(), saved)
    rule = None
    if per_volume:
        rule = volume_rule(saved, healthy)
        cases_as_volumes(scans)
    samples = _samples(scans, spelling, per_volume=per_volume, healthy=healthy)
    _require_something(Path(data), samples, saved, healthy)

    probabilities = classify(saved, prepared, compute)[0]
    if not np.isfinite(probabilities).all():
        raise InputError(f"{saved.folder} gives probabilities that are not finite. Train the model again.")
    scored = [sample for sample in samples if len(sample.labels) == 1]
    combined = np.array([volume_probabilities(probabilities[sample.scans], rule) for sample in scored])
    names = [min(sample.labels) for sample in scored]
    rubric = _rubric(saved, set(names))
    numbers = {fold(name): number for number, name in enumerate(rubric.classes)}
    first_scans = [sample.scans[0] for sample in scored]
    answers = Answers(
        probabilities=rubric.widened(combined),
        labels=np.array([numbers[fold(name)] for name in names]),
        patients=patient_groups(scans)[first_scans],
        persons=patient_numbers(scans)[first_scans],
        slices=np.array([len(sample.scans) for sample in scored]),
    )
    found = measure(answers, rubric) | {
        "unit": "volume" if per_volume else "scan",
        "unlabelled": sum(not sample.labels for sample in samples),
        "mixed_volumes": [sample.name for sample in samples if len(sample.labels) > 1],
        "left_out": {item.file: item.reason for item in inventory.left_out},
    }
    notes = [*split_notes, *_notes_on_classes(found, spelling), *_notes_on_scans(found, scans, spelling, healthy)]
    refused = [item.file for item in inventory.left_out if item.refused]
    if refused:
        notes.append(f"Not scored, since they cannot be read: {counted(len(refused), 'file')} ({some(refused)}).")
    return found | {"notes": notes}
