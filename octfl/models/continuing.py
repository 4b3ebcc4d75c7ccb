"""Starting training from the model of an earlier run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from octfl.common.errors import InputError
from octfl.common.text import fold, printable, some
from octfl.data.records import Preparation
from octfl.models.heads import LinearHead, LogisticHead, RidgeHead, head_of, with_head
from octfl.models.saved import SavedModel, load_model, model_folder, read_record
from octfl.models.weights import Weights, build, load_encoder, weights_of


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
    head = {part: new[part] + array.mean(axis=0) for part, array in old.items()}
    for c, name in enumerate(classes):
        if fold(name) in rows:
            for part, array in old.items():
                head[part][c] = array[rows[fold(name)]]
    return head


def load_for_training(folder: Path, backbone: str) -> SavedModel:
    """Read the model in `folder`, which must have that backbone, and layers to go on training."""
    record = read_record(folder)
    stored = printable(str(record.get("backbone", backbone)))
    if record.get("head") in (RidgeHead.kind, LogisticHead.kind):
        raise InputError(
            f"{folder} holds a model of concord-fast, which is no start for fine-tuning. Set 'weights' "
            "to imagenet, or to the model of a run that trains a backbone."
        )
    if stored != backbone:
        raise InputError(
            f"The weights in {folder} do not fit {backbone}: they are for {stored}. Set 'backbone' to {stored}."
        )
    return load_model(folder)


def _why_a_new_head(saved: SavedModel, classes: Sequence[str], keep_head: bool) -> str | None:
    """The reason that the earlier model's head cannot be kept, or None if it can."""
    if not keep_head:
        return "without its head, since this method has a head of its own"
    if not isinstance(saved.network.head, LinearHead):
        return f"with a new head, since only a linear one can be kept and its head is '{saved.network.head.kind}'"
    if set(map(fold, classes)).isdisjoint(map(fold, saved.classes)):
        return f"with a new head, since it has none of this run's classes (it has {some(saved.classes)})"
    return None


def _describe_kept_head(old_classes: Sequence[str], classes: Sequence[str]) -> str:
    added = [name for name in classes if fold(name) not in map(fold, old_classes)]
    dropped = [name for name in old_classes if fold(name) not in map(fold, classes)]
    text = "and kept its head"
    if added:
        text += f", with new rows for {some(added)}"
    if dropped:
        text += f", without the rows for {some(dropped)}"
    return text


def continued(
    folder: Path, backbone: str, classes: Sequence[str], preparation: Preparation, seed: int, *, keep_head: bool
) -> Start:
    """Start from the model in `folder`. A linear head is kept for the classes of the same name, if `keep_head`."""
    saved = load_for_training(folder, backbone)
    model = build(backbone, len(classes), seed, size=preparation.size)
    load_encoder(model, saved.network.state_dict(), folder, backbone, "backbone")  # it may be for another image size
    weights = weights_of(model)

    reason = _why_a_new_head(saved, classes, keep_head)
    if reason is None:
        head = matched_head(weights_of(saved.network.head), saved.classes, head_of(weights), classes)
        weights = with_head(weights, head)

    outcome = reason or _describe_kept_head(saved.classes, classes)
    notes = [f"Training went on from the model of run {saved.record.get('run', 'unknown')}, {outcome}."]
    if saved.preparation != preparation:
        notes.append(
            f"That model was trained with prepare={saved.preparation.mode} and image_size={saved.preparation.size}, "
            f"and this run has prepare={preparation.mode} and image_size={preparation.size}, so it may score less at "
            "first."
        )
    return Start(weights, kept_head=reason is None, notes=notes)
