"""The option `path_pattern`, such as `{patient}/{eye}/*`, which must fit a whole path. Only `**` spans folders."""

import re
from typing import NamedTuple

MAX_LENGTH = 256
MAX_WILDCARDS = 16
_PLACEHOLDERS = ("{patient}", "{eye}", "{volume}", "{visit}")


class Span(NamedTuple):
    """The part of a path that a placeholder matched."""

    name: str
    start: int
    end: int


def _possible_ends(wildcard: str, path: str, start: int, candidates: list[int]) -> list[int]:
    """Select where a wildcard that begins at `start` may end, in order of preference."""
    ends = [end for end in candidates if end >= start]
    if wildcard == "**":
        return ends[::-1]
    if wildcard == "**/":
        return [end for end in reversed(ends) if end == start or path[end - 1] == "/"]
    end_of_name = f"{path}/".index("/", start)
    ends = [end for end in ends if end <= end_of_name]
    if wildcard == "*":
        return ends[::-1]
    return [end for end in ends if end > start]


class PathPattern:
    """A compiled pattern. A placeholder takes as little as it can, and a star as much.

    It is matched by backtracking with memoisation. As one regular expression, a pattern with many stars can take hours
    over a path that does not fit it.
    """

    def __init__(self, pattern: str) -> None:
        parts = re.split(r"(\{.*?\}|\*\*/?|\*)", pattern[: MAX_LENGTH + 1].replace("\\", "/"))
        self._wildcards = parts[1::2]
        if len(pattern) > MAX_LENGTH or len(self._wildcards) > MAX_WILDCARDS:
            raise ValueError(f"it is past the limit of {MAX_LENGTH} characters or {MAX_WILDCARDS} stars and names")
        names = [part for part in self._wildcards if part.startswith("{")]
        repeated = {name for name in names if names.count(name) > 1}
        if not names or not set(names) <= set(_PLACEHOLDERS) or repeated - {"{patient}"}:
            raise ValueError(
                "it must hold {patient}, {eye}, {volume} or {visit}, as in '{patient}/{eye}/*', and only {patient} "
                "more than once"
            )
        prefix, *self._literals = parts[::2]  # one follows each wildcard
        self._prefix = re.compile(re.escape(prefix), re.IGNORECASE)
        escaped = [re.escape(literal) for literal in self._literals]
        escaped[-1] += r"\Z"
        self._lookaheads = [re.compile(f"(?={literal})", re.IGNORECASE) for literal in escaped]

    def fit(self, path: str) -> list[Span] | None:
        """Return what each placeholder matches in `path`, or None if the pattern does not fit."""
        prefix = self._prefix.match(path)
        if prefix is None:
            return None
        untried_ends = [[found.start() for found in lookahead.finditer(path)] for lookahead in self._lookaheads]

        def fit_from(index: int, start: int) -> list[Span] | None:
            if index == len(self._wildcards):
                return []
            wildcard = self._wildcards[index]
            for end in _possible_ends(wildcard, path, start, untried_ends[index]):
                spans = fit_from(index + 1, end + len(self._literals[index]))
                if spans is not None:
                    return [Span(wildcard[1:-1], start, end), *spans] if wildcard in _PLACEHOLDERS else spans
                untried_ends[index].remove(end)  # what follows fails from there, wherever this wildcard starts
            return None

        return fit_from(0, prefix.end())
