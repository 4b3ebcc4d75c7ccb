"""`octfl model export`: a trained model for a runtime that has no octfl."""

from os import PathLike
from pathlib import Path
from typing import Literal

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import suggest
from octfl.inference.to_bundle import write_bundle
from octfl.inference.to_onnx import write_onnx
from octfl.models.saved import load_model

_WRITERS = {"onnx": write_onnx, "monai-bundle": write_bundle}


def export_model(
    model: str | PathLike[str], *, out: str | PathLike[str], format: Literal["onnx", "monai-bundle"] = "onnx"
) -> Path:
    """Write a model with its card and the code that reads and prepares scans, and return the card's path.

    Args:
        model: A run's folder, or a model folder.
        out: A new folder. For `onnx` it may be a file, `NAME.onnx`, with the rest in `NAME-files/` beside it.
        format: `onnx`, which needs `pip install 'octfl[onnx]'`, or `monai-bundle`.

    Raises:
        InputError: There is no usable model, `out` exists, or the packages for ONNX are missing.
        RunError: The network cannot be written as ONNX, or ONNX Runtime does not reproduce it. Nothing is written.
    """
    if format not in _WRITERS:
        raise InputError(f"There is no format '{format}'. {suggest(format, _WRITERS)}")
    saved = load_model(Path(model))
    card = _WRITERS[format](saved, Path(out))
    if saved.record.get("personal"):
        log.warning("This model was fitted to one site's own scans. Treat the export as that site's data.")
    return card
