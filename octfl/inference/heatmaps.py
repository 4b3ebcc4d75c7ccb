"""`predict --heatmaps`: each original B-scan, tinted where the model finds the evidence for its answer."""

from itertools import groupby
from pathlib import Path

from octfl.common.progress import in_batches
from octfl.data.preprocess.retina import unprepare
from octfl.data.readers import loaded_frames
from octfl.inference.scans import PreparedScans
from octfl.models.evidence import evidence, overlay
from octfl.models.saved import SavedModel
from octfl.storage.files import new_folder
from octfl.training.device import Compute


def write_heatmaps(saved: SavedModel, scans: PreparedScans, compute: Compute, out: Path) -> None:
    """Write `FILE-FRAME.png` for each scan into the new folder `out`. Each file is decoded once more."""
    listed, network = scans.inventory.scans, compute.place(saved.network)
    files = [list(numbers) for _, numbers in groupby(range(len(listed)), lambda i: listed[i].file)]
    with new_folder(out) as folder:
        for numbers in (numbers for batch in in_batches(files, 64, "Drawing heat maps") for numbers in batch):
            first, wanted = listed[numbers[0]], {listed[i].frame: i for i in numbers}
            (folder / first.file).parent.mkdir(parents=True, exist_ok=True)
            frames = loaded_frames(scans.inventory.folder, first.file, first.crop)
            for number, scan in ((n, frame.scaled()) for n, frame in enumerate(frames, 1) if n in wanted):
                prepared = evidence(network, compute.tensor(scans[wanted[number]]))
                heat = unprepare(prepared, scan, saved.preparation, listed[wanted[number]].depth)
                overlay(scan, heat).save(folder / f"{first.file}-{number}.png", compress_level=1)
