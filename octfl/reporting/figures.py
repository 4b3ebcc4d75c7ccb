"""The choice of a run's charts, and of the series in each."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from octfl.reporting.charts import Chart, Point, Series, unit_square, x_axis, y_axis
from octfl.reporting.evidence import is_number, name_of
from octfl.reporting.stored import Round, StoredRun

_PALETTE = ("#0072b2", "#9c4dcc", "#56b4e9", "#7b8794", "#1f2f8f", "#d98ad1", "#5b3a7a", "#8f9fe8")
"""Colours that only tell lines apart. Green, orange and yellow are kept for the verdicts."""
_INK = "#1c2733"
_VERDICTS = {"clean": "#1b7f5c", "noisy": "#c2410c", "undetermined": "#8a6d00"}


def _points(pairs: Iterable[tuple[float, Any]]) -> list[Point]:
    return [(x, y) for x, y in pairs if is_number(y) and math.isfinite(y)]


def relabelling_rounds(run: StoredRun) -> list[int]:
    """List the rounds in which a method relabelled, or the number of changed labels moved. 0 is before training."""
    before = run.summary.opening.edits
    found = [0] if any(before.values()) else []
    for line in run.rounds:
        if line.relabelled or any(edits != before.get(site, 0) for site, edits in line.edits.items()):
            found.append(line.round)
        before = line.edits
    return found


class Figures:
    """The charts of one run.

    A site has its verdict's colour in every chart, a dashed line if it is flagged, and unless they are many a marker.
    """

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self._sites = run.summary.sites
        self._marks = relabelling_rounds(run)

    def _of_site(self, site: str, points: list[Point]) -> Series:
        verdict = self._sites[site].verdict
        if len(self._sites) <= len(_PALETTE):
            number = list(self._sites).index(site)
            name = f"{site} ({verdict})" if verdict else site
        else:
            number = 0
            name = f"{verdict} sites" if verdict else "sites without a verdict"
        colour = _VERDICTS[verdict] if verdict else _PALETTE[number]
        return Series(name, points, colour, dashed=verdict == "noisy", gaps=True, marker=number)

    def _over_rounds(self, value: Callable[[Round], Any]) -> list[Point]:
        return _points((line.round, value(line)) for line in self._run.rounds)

    def _by_site(self, by_round: Mapping[int, Mapping[str, Any]]) -> list[Series]:
        return [
            self._of_site(site, _points((number, values.get(site)) for number, values in by_round.items()))
            for site in self._sites
        ]

    def _chart(self, title: str, caption: str, series: list[Series], *reach: float, **y: bool) -> list[Chart]:
        """Build a chart over the rounds whose axis also covers `reach`, or none if there is nothing to draw."""
        series = [line for line in series if line.points]
        if not series:
            return []
        x = x_axis([0, self._run.rounds[-1].round], whole=True)
        values = [*reach, *(value for line in series for _, value in line.points)]
        return [Chart(title, caption, series, x, y_axis(values, **y), marks=self._marks)]

    def _accuracy(self) -> list[Chart]:
        def held_back(pool: str) -> list[Point]:
            return self._over_rounds(lambda line: getattr((line.held_back or {}).get(pool), "accuracy", None))

        where = " at unflagged sites" if held_back("flagged") else ""
        doubt = "noisy" if self._run.summary.with_verdict("noisy") else "undetermined"
        series = [
            Series("test set", self._over_rounds(lambda line: line.test and line.test.accuracy), _INK),
            Series(f"held back{where}", held_back("unflagged"), _PALETTE[0], marker=1),
            Series("held back at flagged sites", held_back("flagged"), _VERDICTS[doubt], dashed=True, marker=2),
        ]
        final = self._run.summary.test
        last = self._run.rounds[-1]
        if final and self._run.summary.closing.measures:
            series.append(
                Series("test set, after the closing step", [(last.round, final.accuracy)], _PALETTE[1], marker=3)
            )
        return self._chart("Accuracy", "The shared model's accuracy after each round.", series, 1, shares=True)

    def training(self) -> list[Chart]:
        """Chart accuracy, loss, changed labels and aggregation weights."""
        rounds = self._run.rounds
        if not rounds:
            return []
        losses = self._by_site({line.round: line.site_loss for line in rounds})
        losses.append(Series("mean", self._over_rounds(lambda line: line.loss), _INK))
        edits = self._by_site({0: self._run.summary.opening.edits} | {line.round: line.edits for line in rounds})
        edits = [series for series in edits if any(count for _, count in series.points)]
        shares = {line.round: dict.fromkeys(self._sites, 0) | line.site_share for line in rounds if line.site_share}
        return [
            *self._accuracy(),
            *self._chart("Training loss", "Each site's loss, and the mean over all scans.", losses, 0),
            *self._chart(
                "Changed labels", "The number of labels changed or withheld after each round.", edits, 0, whole=True
            ),
            *self._chart(
                "Aggregation weights", "Each site's share in the averaged model.", self._by_site(shares), 0, shares=True
            ),
        ]

    def method_measures(self) -> tuple[list[Chart], dict[str, Any]]:
        """Chart each other measure that is a number, or one per site or class; give the last value of the rest."""
        uncharted = {}
        charts = []
        extras = {line.round: line.model_extra or {} for line in self._run.rounds}
        for key in dict.fromkeys(key for extra in extras.values() for key in extra):
            parts = {number: extra[key] for number, extra in extras.items() if isinstance(extra.get(key), dict)}
            names = list(dict.fromkeys(name for part in parts.values() for name in part))
            if names and self._sites.keys() >= set(names):
                series = self._by_site(parts)
            else:
                series = [Series("", _points((number, extra.get(key)) for number, extra in extras.items()), _INK)]
                for i, name in enumerate(names):
                    points = _points((number, part.get(name)) for number, part in parts.items())
                    series.append(Series(name, points, _PALETTE[i % len(_PALETTE)], marker=i + i // len(_PALETTE)))
            if any(line.points for line in series):
                charts += self._chart(name_of(key), "", series, 0)
            else:
                uncharted[key] = next(extra[key] for extra in reversed(extras.values()) if key in extra)
        return charts, uncharted

    def descriptors(self) -> Chart | None:
        """Plot the sites by two of their spectral descriptors."""
        by_site = {name: site.evidence or {} for name, site in self._sites.items()}
        described = {name: evidence for name, evidence in by_site.items() if "mean_similarity" in evidence}
        if not described:
            return None
        up = "max_similarity" if all("max_similarity" in e for e in described.values()) else "mean_square_similarity"
        points = {name: (evidence["mean_similarity"], evidence[up]) for name, evidence in described.items()}
        across, upward = zip(*points.values(), strict=True)
        return Chart(
            "Spectral descriptors",
            f"{name_of(up)} against the mean. Label noise makes a site's classes more similar: up and to the right.",
            [self._of_site(name, [point]) for name, point in points.items()],
            x_axis(across),
            y_axis(upward),
            x_name="mean similarity of the site's classes",
        )

    @staticmethod
    def roc(referral: Mapping[str, Any], where: str = "at the sites") -> Chart | None:
        """Plot the ROC curve of referral, with the point of the model's threshold."""
        sensitivities = referral["roc"]
        if not sensitivities:
            return None
        curve = [(number / (len(sensitivities) - 1), value) for number, value in enumerate(sensitivities)]
        point = (1 - referral["specificity"], referral["sensitivity"])
        series = [
            Series("chance", [(0, 0), (1, 1)], _PALETTE[3], dashed=True, bare=True),
            Series(f"the model (AUC {referral['auc']:.3f})", [(0, 0), *curve], _PALETTE[0], bare=True),
            Series("its threshold", [point], _INK),
        ]
        return unit_square(
            f"ROC curve {where}", "Referral at each threshold.", series, "1 − specificity", "sensitivity"
        )

    @staticmethod
    def reliability(calibration: Mapping[str, Any]) -> Chart:
        """Plot the accuracy against the model's top probability."""
        points = [(row["confidence"], row["accuracy"]) for row in calibration["reliability"]]
        series = [
            Series("perfect calibration", [(0, 0), (1, 1)], _PALETTE[3], dashed=True, bare=True),
            Series("the model", points, _PALETTE[0]),
        ]
        caption = "Below the diagonal, the model is surer than it should be."
        return unit_square("Calibration", caption, series, "top probability", "accuracy")

    def every_chart(self) -> list[Chart]:
        """All the charts that the report shows."""
        summary = self._run.summary
        charts = [self.descriptors()]
        if summary.trains_in_rounds:
            charts += [*self.training(), *self.method_measures()[0]]
        if summary.test_referral:
            charts.append(self.roc(summary.test_referral, "on the test set"))
        pooled = summary.evaluation.pooled if summary.evaluation else None
        if pooled:
            charts.append(self.reliability(pooled["calibration"]))
            charts.append(self.roc(pooled["referral"]) if "referral" in pooled else None)
        return [chart for chart in charts if chart]
