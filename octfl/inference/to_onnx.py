"""An ONNX graph, and beside it the code that prepares scans for it."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from octfl.common.errors import InputError, RunError
from octfl.common.seeds import stream
from octfl.common.text import printable
from octfl.data.phantoms import CLASSES, phantom
from octfl.inference.card import description, model_card
from octfl.inference.vendoring import write_scripts
from octfl.models.saved import SavedModel
from octfl.storage.files import new_folder, require_new, write_atomic
from octfl.storage.versions import Version

_OPSET = 18
_TOLERANCE = 1e-4
_REMEDY = "Upgrade onnx, onnxscript and onnxruntime, or use --format monai-bundle."
_COMMAND = '''"""Print each scan's predicted class and probabilities as CSV."""

from pathlib import Path

from scripts import main

main(Path(__file__).resolve().parent / {graph!r})
'''
_USAGE = """\
```sh
pip install -r requirements.txt
python predict.py SCANS > predictions.csv
```

`SCANS` is a file or a folder. `--per-volume` gives one row for each volume. From Python, in this folder:

```python
from scripts import OnnxModel

model = OnnxModel({graph!r})
image = model.prepare(scan)  # one B-scan, an array of (rows, columns) from 0 to 1
print(model.probabilities(image[None]))
```

The graph takes `images` and gives `probabilities` and `logits`, in opset {opset}. Its metadata holds the classes and
the preparation, as JSON under `octfl`.

**The graph holds no preparation: give it only scans that `scripts/` prepared.**"""


class _WithSoftmax(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        logits = self.network(images)
        return logits.softmax(dim=1), logits


def _graph(saved: SavedModel) -> bytes:
    shape = saved.preparation.shape
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # about PyTorch's own internals
            program = torch.onnx.export(
                _WithSoftmax(saved.network).eval(),
                (torch.zeros(2, 1, *shape),),
                input_names=["images"],
                output_names=["probabilities", "logits"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node):
        del part.metadata_props[:]  # stack traces, with the paths of the exporter's computer
    proto.metadata_props.add(key="octfl", value=json.dumps({"format": Version.MODEL, **description(saved)}))
    return proto.SerializeToString()


@contextmanager
def _failing_as(failure: str) -> Iterator[None]:
    """The exporter, protobuf and ONNX Runtime each raise errors of their own, with no common base."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # the exporter's own message is a page of advice
        line = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise RunError(f"{failure} ({printable(line)}), so nothing was written. {_REMEDY}") from error


def _check(graph: bytes, saved: SavedModel) -> None:
    """Compare ONNX Runtime with PyTorch on a few phantoms, since the exporter changes with each release.

    It compares logits, because a head that is sure of itself gives probabilities of 0 and 1 despite an error.
    """
    from octfl.inference.runners.with_onnx import OnnxModel

    with _failing_as("ONNX Runtime cannot run the exported network"):
        exported = OnnxModel(graph)
        images = np.stack([exported.prepare(phantom(kind, stream(0, kind)) / 255) for kind in CLASSES])
        (found,) = exported.session.run(["logits"], {"images": images})
    with torch.inference_mode():
        expected = saved.network(torch.from_numpy(images)).numpy()
    scale = 1 + np.abs(expected.max(axis=1)).max()
    if not np.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE * scale):
        raise RunError(f"ONNX Runtime does not give the same answers as PyTorch, so nothing was written. {_REMEDY}")


def write_onnx(saved: SavedModel, out: Path) -> Path:
    """Write the folder `out`, or the file `out` and a folder beside it. Returns the card's path."""
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]
    if missing:
        raise InputError(f"Exporting to ONNX needs {', '.join(missing)}. Run: pip install 'octfl[onnx]'")
    as_file = out.suffix.lower() == ".onnx" and not out.is_dir()
    folder = out.with_name(f"{out.stem}-files") if as_file else out
    name = f"../{out.name}" if as_file else "model.onnx"
    require_new(out)
    with new_folder(folder) as partial:
        with _failing_as("This network cannot be written as ONNX"):
            graph = _graph(saved)
        _check(graph, saved)
        write_scripts(partial, "octfl.inference.runners.with_onnx")
        write_atomic(partial / "predict.py", _COMMAND.format(graph=name))
        write_atomic(partial / "README.md", model_card(saved, _USAGE.format(graph=name, opset=_OPSET)))
        write_atomic(out if as_file else partial / name, graph)
    return folder / "README.md"
