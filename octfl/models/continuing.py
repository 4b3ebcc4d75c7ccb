"""Going on from the model of an earlier run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import fold, printable, some
from octfl.data.records import Preparation
from octfl.models.heads import head_name, head_of, with_head
from octfl.models.saved import load_model, model_folder
from octfl.models.weights import Weights, build, load_body, refuse_ridge, weights_of
from octfl.storage.files import read_mapping
from octfl.storage.versions import Version


@dataclass(frozen=True)
class Start:
    """The weights that training begins with, whether their head is a trained one, and notes for the report."""

    weights: Weights
    kept_head: bool = False
    notes: Sequence[str] = ()


def earlier_model(source: str | Path) -> Path | None:
    """The model folder that `source` stands for: itself, the one in a run's folder, or the one that it lies in."""
    if not isinstance(source, Path):
        return None
    if source.is_dir():
        return model_folder(source)
    described = source.name == "model.safetensors" and source.with_name("model.json").exists()
    return source.parent if described else None


def matched_head(old: Weights, names: Sequence[str], new: Weights, classes: Sequence[str]) -> Weights:
    """A linear head for `classes`, with the rows of `old` for those among its `names`.

    The other rows are those of `new` plus the mean old row, since only the differences between rows count.
    """
    rows = {fold(name): row for row, name in enumerate(names)}
    return {
        part: np.stack(
            [
                array[rows[fold(name)]] if fold(name) in rows else new[part][c] + array.mean(axis=0)
                for c, name in enumerate(classes)
            ]
        )
        for part, array in old.items()
    }


def _check_trainable(folder: Path, backbone: str) -> None:
    record = read_mapping(folder / "model.json", Version.MODEL)
    refuse_ridge(record.get("head"), folder)
    if (theirs := record.get("backbone", backbone)) != backbone:
        theirs = printable(str(theirs))
        raise InputError(
            f"The weights in {folder} do not fit {backbone}: they are for {theirs}. Set 'backbone' to {theirs}."
        )


def continued(
    folder: Path, backbone: str, classes: Sequence[str], preparation: Preparation, seed: int, *, keep_head: bool
) -> Start:
    """Start from the model in `folder`. A linear head is kept for the classes of the same name, if `keep_head`."""
    _check_trainable(folder, backbone)
    saved = load_model(folder)
    old, model = weights_of(saved.network), build(backbone, len(classes), seed, size=preparation.size)
    load_body(model, saved.network.state_dict(), folder, backbone, "backbone")  # it may be for another image size
    head = head_of(new := weights_of(model))
    known, wanted = {fold(name) for name in saved.classes}, {fold(name) for name in classes}
    kept = False
    if not keep_head:
        outcome = "without its head, since this method has a head of its own"
    elif head_name(old) != "linear":
        outcome = f"with a new head, since only a linear one can be kept and its head is '{head_name(old)}'"
    elif not known & wanted:
        outcome = f"with a new head, since it has none of this run's classes (it has {some(saved.classes)})"
    else:
        kept, head = True, matched_head(head_of(old), saved.classes, head, classes)
        outcome = "and kept its head"
        if added := [name for name in classes if fold(name) not in known]:
            outcome += f", with new rows for {some(added)}"
        if dropped := [name for name in saved.classes if fold(name) not in wanted]:
            outcome += f", without the rows for {some(dropped)}"
    notes = [f"Training went on from the model of run {saved.record.get('run', 'unknown')}, {outcome}."]
    if (then := saved.preparation) != preparation:
        notes.append(
            f"That model was trained with prepare={then.mode} and image_size={then.size}, and this run has "
            f"prepare={preparation.mode} and image_size={preparation.size}, so it may score less at first."
        )
    return Start(with_head(new, head), kept, notes)
