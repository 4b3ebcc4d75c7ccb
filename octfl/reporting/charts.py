"""The series, axes and ticks of the report's charts, which `templates/parts.html` draws as SVG.

matplotlib is not used here, since every run writes a report and `octfl report` should take under a second. A process
that writes a report of four charts takes 0.3 s of CPU; importing matplotlib and drawing the same four adds 0.6 s. The
template also escapes the names of sites and classes as it does all other text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    """A line or a single dot. With `gaps`, the line breaks at rounds without a value. One name is one legend entry.

    The `marker`, from 0, tells apart lines of one colour. A `bare` line has none.
    """

    name: str
    points: list[Point]
    colour: str
    dashed: bool = False
    gaps: bool = False
    marker: int = 0
    bare: bool = False

    @property
    def marked(self) -> list[Point]:
        """The points that get a marker: all of a few, or else about six, at other rounds for each marker."""
        if self.bare:
            return []
        step = 1 if len(self.points) <= 12 else len(self.points) // 6
        return self.points[self.marker % step :: step]


@dataclass(frozen=True)
class Axis:
    """Maps values to pixels from `start` to `end`. It reaches from the first tick to the last."""

    ticks: list[float]
    start: float
    end: float
    shares: bool = False

    def place(self, value: float) -> float:
        """Return the pixel position of a value."""
        along = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + along * (self.end - self.start), 1)

    def text(self, value: float) -> str:
        """Format a tick's label."""
        return f"{100 * value:z.4g}%" if self.shares else f"{value:z.6g}"


def ticks(values: Sequence[float], *, whole: bool = False) -> list[float]:
    """Choose two to seven round numbers that span the values."""
    low = min(values)
    high = max(values)
    if high - low <= 1e-6 * abs(high):
        low, high = (min(low, 0), max(high, 0)) if high else (0, 1)
    rough = max((high - low) / 5, 1 if whole else 0)
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
    return [i * step for i in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


@dataclass(frozen=True)
class Chart:
    """A chart of 480 by 250 pixels. `marks` are the rounds that get a vertical line."""

    title: str
    caption: str
    series: list[Series]
    x: Axis
    y: Axis
    x_name: str = "round"
    y_name: str = ""
    marks: Sequence[int] = ()

    @property
    def legend(self) -> list[Series]:
        """The legend's entries: one series for each name."""
        return list({series.name: series for series in self.series if series.name}.values())


def x_axis(values: Sequence[float], *, whole: bool = False) -> Axis:
    """Build the horizontal axis for these values."""
    return Axis(ticks(values, whole=whole), 52, 464)


def y_axis(values: Sequence[float], *, whole: bool = False, shares: bool = False) -> Axis:
    """Build the vertical axis for these values."""
    return Axis(ticks(values, whole=whole), 208, 12, shares)


def unit_square(title: str, caption: str, series: list[Series], x_name: str, y_name: str) -> Chart:
    """Build a chart of one share against another, each from 0 to 100%."""
    shares = ticks([0, 1])
    x = Axis(shares, 68, 458, shares=True)
    return Chart(title, caption, series, x, y_axis(shares, shares=True), x_name, y_name)
