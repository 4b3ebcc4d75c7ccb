"""Reading and preparing the scans to classify. Exported models carry this module, so it must not need PyTorch."""

import tempfile
from os import PathLike
from pathlib import Path

import numpy as np

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import some
from octfl.data.cache.decoding import prepared_images
from octfl.data.cache.store import Cache
from octfl.data.inventory.folder import take_inventory, warn_of_problems
from octfl.data.options import given_reading, reading_for
from octfl.data.records import Preparation


class PreparedScans:
    """A dataset of the scans of a folder or file. An item is the network's input: (1, S, S) float32 from 0 to 1.

    Attributes:
        inventory: The scans, in the items' order, and the files that gave none.
        images: The same scans as (S, S) uint8.
    """

    def __init__(
        self,
        data: Path,
        preparation: Preparation,
        reading: str | PathLike[str] | None = None,
        *,
        labelled: bool = False,
        labels: str | PathLike[str] | None = None,
    ) -> None:
        """Read and prepare the scans. `reading` is a YAML file of reading options, or a `site.yaml`.

        With `labelled` they get their labels and patients too, from the table `labels` if that is given.
        """
        options = given_reading(reading, labels)
        if not data.exists():
            raise InputError(f"{data} does not exist. Give a scan, or a folder of scans.")
        if Path(tempfile.gettempdir()).resolve().is_relative_to(data.resolve()):
            raise InputError(f"{data} holds the folder for temporary files. Set TMPDIR to a folder outside it.")
        # The mapped images outlive their folder, so no copy of a patient's scan stays on the disk.
        with tempfile.TemporaryDirectory(prefix="octfl-") as scratch:
            cache = Cache(Path(scratch))
            self.inventory = take_inventory(data, cache, preparation=preparation, reading=options, labelled=labelled)
            self.images = prepared_images(cache, preparation, self.inventory.scans)
        if reading_for(self.inventory.folder, options).classify_flawed:
            for scan in self.inventory.scans:
                scan.flawed = False
        warn_of_problems(self.inventory)
        skipped = [f"{item.file} ({item.reason})" for item in self.inventory.left_out if not item.refused]
        if skipped:
            log.warning("Passed over %s.", some(skipped))

    def keep(self, chosen: np.ndarray) -> None:
        """Drop the scans that are not in a mask of shape (N,)."""
        numbers = np.flatnonzero(chosen)
        self.inventory.scans = [self.inventory.scans[number] for number in numbers]
        self.images = self.images.select(numbers)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.images[np.array([index])] / np.float32(255)
