"""Formatting numbers, times and lists for readers."""

from collections.abc import Iterable, Sequence

from octfl.common.text import some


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
