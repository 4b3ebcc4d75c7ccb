"""`predict --heatmaps`: each original B-scan, tinted where the model finds the evidence for its answer."""

from itertools import chain, groupby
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
    records = scans.inventory.scans
    network = compute.place(saved.network)
    numbers_by_file = [list(numbers) for _, numbers in groupby(range(len(records)), lambda i: records[i].file)]
    with new_folder(out) as folder:
        for numbers in chain.from_iterable(in_batches(numbers_by_file, 64, "Drawing heat maps")):
            first = records[numbers[0]]
            number_of_frame = {records[i].frame: i for i in numbers}
            (folder / first.file).parent.mkdir(parents=True, exist_ok=True)
            for frame, decoded in enumerate(loaded_frames(scans.inventory.folder, first.file, first.crop), 1):
                if frame not in number_of_frame:
                    continue
                number = number_of_frame[frame]
                original = decoded.scaled()
                on_prepared = evidence(network, compute.tensor(scans[number]))
                heat = unprepare(on_prepared, original, saved.preparation, records[number].depth)
                overlay(original, heat).save(folder / f"{first.file}-{frame}.png", compress_level=1)
