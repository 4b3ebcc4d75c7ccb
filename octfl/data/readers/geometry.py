"""Where frames lie on the retina: which are circles, and in what order the lines of a volume follow one another."""

from collections.abc import Sequence

import numpy as np

from octfl.common.text import words
from octfl.data.readers.frame import Metadata

_CIRCLE_WORDS = {"circle", "circles", "circular", "circumpapillary", "cprnfl", "ring"}
_PARALLEL = np.sin(np.radians(10))


def describes_circle(description: str, *, single: bool) -> bool:
    """Tell whether a series' description is that of a circle scan. A scan of the nerve fibres in one frame is one."""
    found = set(words(description))
    if any(word.startswith(("macul", "fove")) for word in found):
        return False
    return not found.isdisjoint(_CIRCLE_WORDS) or (single and not found.isdisjoint({"rnfl", "peripapillary"}))


def is_closed(points: np.ndarray) -> bool:
    """Tell whether a frame's path, as (N, 2) points, ends near its start."""
    return len(points) > 4 and bool(np.linalg.norm(points[-1] - points[0]) < 0.5 * np.ptp(points, axis=0).min())


def _by_lines(points: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Give each line its angle if they form a star, and else its offset across them."""
    along = directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-12)
    turned = along - np.outer(along @ along[0], along[0])
    if (sines := np.linalg.norm(turned, axis=1)).max() > _PARALLEL:
        return np.arctan2(along @ turned[sines.argmax()] / sines.max(), along @ along[0]).round(6) % round(np.pi, 6)
    offsets = points - points[0]
    offsets -= np.outer(offsets @ along[0], along[0])
    across = offsets[np.linalg.norm(offsets, axis=1).argmax()]
    return (points @ across * np.sign(across[np.abs(across).argmax()]) / max(np.linalg.norm(across), 1e-12)).round(6)


def positions(frames: Sequence[Metadata]) -> Sequence[float | None]:
    """Place the frames of one volume across it: by their lines if those differ, or else by their numbers."""
    lines = [frame.line for frame in frames if frame.line]
    if len(lines) == len(frames) and len({len(point) for point, _ in lines}) == 1:
        found = _by_lines(*np.moveaxis(np.array(lines), 1, 0))
        if np.ptp(found) > 0:
            return found.tolist()
    return [frame.number for frame in frames]
