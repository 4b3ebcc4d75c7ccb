"""Formatting numbers, times and lists for readers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from octfl.common.text import counted, some


def duration(seconds: float) -> str:
    """Format a length of time in the unit that suits it."""
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min" if seconds >= 600 else f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 3 * 86400 else f"{seconds / 86400:.0f} days"


def percent(share: float | None) -> str:
    """Format a share to one decimal, or None as a dash."""
    return "–" if share is None else f"{share:.1%}"


def with_interval(scores: Mapping[str, Any], measure: str, spec: str = ".1%") -> str:
    """Format a measure with its confidence interval, or as a dash where it is undefined."""
    if scores[measure] is None:
        return "–"
    text = format(scores[measure], spec)
    interval = scores["intervals"][measure]
    if not interval:
        return text
    low, high = interval
    return f"{text} ({low:{spec}} to {high:{spec}})"


def unit_of(samples: int, eyes: int) -> str:
    """The plural noun for what was scored, if `eyes` of the `samples` are whole volumes or eyes."""
    if not eyes:
        return "scans"
    return "eyes" if eyes == samples else "eyes or scans"


def size_of(samples: int, eyes: int) -> str:
    """Count what was scored, as `40 eyes and 3 single scans`."""
    if not eyes:
        return counted(samples, "scan")
    if eyes == samples:
        return counted(eyes, "eye")
    return f"{counted(eyes, 'eye')} and {counted(samples - eyes, 'single scan')}"


def file_stem(title: str) -> str:
    """A short name for a file, of lower-case letters, digits and hyphens."""
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))[:80] or "untitled"


def listed(names: Sequence[object], most: int = 6) -> str:
    """Join names as `a, b and c`."""
    if not 1 < len(names) <= most:
        return some(names, most)
    return f"{some(names[:-1], most)} and {names[-1]}"


def spans(numbers: Iterable[int]) -> str:
    """Format numbers as ranges, such as `1–3, 7`."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def plain(value: object) -> str:
    """Format any measure or setting."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:z,.0f}" if abs(value) >= 1000 else f"{value:z.3g}"
    if isinstance(value, dict):
        return "; ".join(f"{key}: {plain(item)}" for key, item in value.items()) or "–"
    if isinstance(value, list):
        return ", ".join(map(plain, value)) or "–"
    return "–" if value is None else str(value)
