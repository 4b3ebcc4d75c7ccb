"""Ways to make the one pass of `concord-fast` on one core: their speed, and how far they move the features."""

import copy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.data.preprocess.retina import prepare
from octfl.data.readers import original_frame
from octfl.data.records import BAND
from octfl.models.trunk_weights import trunk_weights
from octfl.models.trunks import DINOV2, new_trunk, pool_all
from octfl.models.weights import load_weights
from octfl.training.device import choose_compute

SCANS, BATCH = 128, 16
WAYS = ("float32", "bf16", "bf16, torch.compile", "int8", "ONNX Runtime, float32")
Forward = Callable[[torch.Tensor], list[torch.Tensor]]


def _forward(way: str, trunk: torch.nn.Module, example: torch.Tensor) -> Forward:
    if way == "int8":
        config = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        return torch.ao.quantization.quantize_dynamic(copy.deepcopy(trunk), config)
    if way.startswith("ONNX"):
        program, options = torch.onnx.export(trunk, (example,), input_names=["x"]), onnxruntime.SessionOptions()
        assert program is not None
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
        return lambda images: [torch.from_numpy(maps) for maps in session.run(None, {"x": images.numpy()})]
    forward = torch.autocast("cpu", torch.bfloat16, enabled="bf16" in way)(trunk)
    return torch.compile(forward) if "compile" in way else forward


def _prepared(folder: Path) -> tuple[np.ndarray, float]:
    """An even sample of the scans, and the seconds that it takes to decode, hash and prepare one."""
    files, bands = sorted(folder.glob("*/*.jpeg")), []
    began = time.perf_counter()
    for file in files[:: len(files) // SCANS][:SCANS]:
        frame = original_frame(file.parent, file.name, 1)
        frame.pixel_hash()
        bands.append(prepare(frame.scaled(), BAND))
    return np.stack(bands), (time.perf_counter() - began) / SCANS


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    data, compute = parser(__doc__, data=True, work=False).parse_args().data, choose_compute("cpu")
    torch.set_num_threads(1)
    load_weights(trunk := new_trunk(DINOV2), trunk_weights(DINOV2, "imagenet"))
    batches = compute.images(_prepared(data / "octdl")[0]).split(BATCH)
    with torch.no_grad():
        exact = torch.cat([pool_all(compute.place(trunk)(batch)) for batch in batches])

    def measure(way: str) -> dict[str, Any]:
        began = time.perf_counter()
        with torch.no_grad():
            (forward := _forward(way, trunk, batches[0]))(batches[0])
            ready = time.perf_counter()
            features = torch.cat([pool_all(forward(batch)) for batch in batches])
        seconds, error = time.perf_counter() - ready, ((features - exact) / exact.std(dim=0)).square().mean().sqrt()
        return {"setup": round(ready - began, 1), "per_second": round(SCANS / seconds, 1), "error": error.item()}

    for way in WAYS:
        measure_once("trunk-pass", {"way": way}, measure)
    rows = {row["case"]["way"]: row for row in recorded("trunk-pass")}
    print_table(
        ["way", "scans a second", "set-up", "error"],
        [[way, f"{row['per_second']:.0f}", f"{row['setup']:.0f} s", row["error"]] for way, row in rows.items()],
    )
    network = 1 / rows["bf16" if compute.autocast_type else "float32"]["per_second"]
    reading = {name: _prepared(data / name)[1] for name in ("octdl", "kermany")}
    print_table(
        ["data", "reading and preparing a scan", "share of the pass in the network"],
        [[f"`{name}`", f"{1000 * seconds:.1f} ms", network / (network + seconds)] for name, seconds in reading.items()],
    )


if __name__ == "__main__":
    main()
