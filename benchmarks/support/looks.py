"""Draw the data sets in each of `data split`'s looks: `python -m benchmarks.support.looks DATA`.

The scans go to `DATA/looks/LOOK/DATA_SET`. Any six folders with that layout can take their place.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.support.features import scans_of
from benchmarks.support.federations import DATA_SETS
from octfl.experiments.split.looks import LOOKS


def write_looks(data: Path) -> None:
    """Draw every scan of each data set in each look."""
    for name in DATA_SETS:
        for scan in scans_of(data / name):
            with Image.open(data / name / scan.file) as picture:
                pixels = np.asarray(picture.convert("L"), np.float32) / 255
            for look in LOOKS:
                path = data / "looks" / look.name / name / scan.file
                path.parent.mkdir(parents=True, exist_ok=True)
                look.draw(pixels, scan.pixel_hash).save(path, quality=92)


if __name__ == "__main__":
    write_looks(Path(sys.argv[1]))
