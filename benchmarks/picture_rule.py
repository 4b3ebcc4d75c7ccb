"""The rule for upright B-scans: false alarms on real scans, and how many spoiled copies of them it names.

python -m benchmarks.picture_rule FOLDER...
"""

import io
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from octfl.common.text import table
from octfl.data.readers import appearance, read_frames

SPOIL_EVERY = 8


def _mask(scan: np.ndarray) -> np.ndarray:
    smooth = np.asarray(Image.fromarray(scan).filter(ImageFilter.BoxBlur(6)))
    return (np.digitize(smooth, [70, 110, 150]) * 85).astype(np.uint8)


def _as_jpeg(pixels: np.ndarray) -> np.ndarray:
    Image.fromarray(pixels).save(out := io.BytesIO(), "JPEG")
    return np.asarray(Image.open(out))


SPOILED: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "on its side": (np.rot90, appearance.SIDEWAYS),
    "inverted": (np.invert, appearance.INVERTED),
    "a mask": (_mask, appearance.DRAWN),
    "a mask, as JPEG": (lambda scan: _as_jpeg(_mask(scan)), appearance.DRAWN),
    "upside down": (np.flipud, appearance.UPSIDE_DOWN),
}


def main(folders: list[str]) -> None:
    """Print one row for each folder."""
    rows: list[list[object]] = [
        ["folder", "scans", "false alarms", *SPOILED, "highest median, floor; lowest levelness, rise"]
    ]
    seconds, total = 0.0, 0
    for folder in map(Path, folders):
        named, alarms, measured = defaultdict[str, Counter[bool]](Counter), 0, []
        for number, path in enumerate(sorted(folder.glob("*/*.jpeg"))):
            (frame,) = read_frames(path)
            scan, start = frame.pixels, time.process_time()
            alarms += bool(appearance.fault(scan, 255) or appearance.is_dim(scan, 255) or frame.warning)
            seconds += time.process_time() - start
            sample = appearance.sampled(scan, 255)
            measured.append((*appearance.measures(sample, scan.shape[1] / len(scan)), appearance.rise(sample)))
            for name, (spoil, expected) in SPOILED.items() if number % SPOIL_EVERY == 0 else ():
                found = appearance.fault(spoil(scan), 255)
                named[name][found == expected] += 1
        extremes = [*np.max(measured, axis=0)[:2], *np.min(measured, axis=0)[2:]]
        shares = [f"{named[name][True]} of {named[name].total()}" for name in SPOILED]
        rows.append([folder.name, len(measured), alarms, *shares, ", ".join(f"{value:.2f}" for value in extremes)])
        total += len(measured)
    print(table(rows), f"\n{1000 * seconds / total:.2f} ms of processor time a scan")


if __name__ == "__main__":
    main(sys.argv[1:])
