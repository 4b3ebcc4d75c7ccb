"""Where frames lie on the retina: which are circles, and in what order the lines of a volume follow one another."""

from collections.abc import Sequence

import numpy as np

from octfl.common.text import words
from octfl.data.readers.frame import Metadata

_CIRCLE_WORDS = {"circle", "circles", "circular", "circumpapillary", "cprnfl", "ring"}
_MAX_PARALLEL_SINE = np.sin(np.radians(10))


def describes_circle(description: str, *, single: bool) -> bool:
    """Tell whether a series' description names a circle scan. A `single` frame of the nerve fibre layer counts too."""
    found = set(words(description))
    if any(word.startswith(("macul", "fove")) for word in found):
        return False
    return bool(found & _CIRCLE_WORDS) or (single and bool(found & {"rnfl", "peripapillary"}))


def is_closed(points: np.ndarray) -> bool:
    """Tell whether a frame's path, as (N, 2) points, ends near its start."""
    return len(points) > 4 and bool(np.linalg.norm(points[-1] - points[0]) < 0.5 * np.ptp(points, axis=0).min())


def _line_positions(points: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Give each line its angle if the lines form a star, and else its offset across the raster. Inputs are (N, D)."""
    units = directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-12)
    reference = units[0]
    cosines = units @ reference
    perpendiculars = units - np.outer(cosines, reference)
    sines = np.linalg.norm(perpendiculars, axis=1)
    if sines.max() > _MAX_PARALLEL_SINE:
        signed_sines = units @ perpendiculars[sines.argmax()] / sines.max()
        return np.arctan2(signed_sines, cosines).round(6) % round(np.pi, 6)

    offsets = points - points[0]
    offsets -= np.outer(offsets @ reference, reference)
    across = offsets[np.linalg.norm(offsets, axis=1).argmax()]
    sign = np.sign(across[np.abs(across).argmax()])  # so that the order does not depend on which line comes first
    return (points @ across * sign / max(np.linalg.norm(across), 1e-12)).round(6)


def positions(frames: Sequence[Metadata]) -> Sequence[float | None]:
    """Place the frames of one volume across it: by their lines if those differ, or else by their numbers."""
    lines = [frame.line for frame in frames if frame.line]
    dimensions = {len(point) for point, _ in lines}
    if len(lines) == len(frames) and len(dimensions) == 1:
        points, directions = np.moveaxis(np.array(lines), 1, 0)
        found = _line_positions(points, directions)
        if np.ptp(found) > 0:
            return found.tolist()
    return [frame.number for frame in frames]
