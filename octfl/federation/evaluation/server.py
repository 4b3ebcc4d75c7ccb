"""The coordinator's side of an evaluation. It reads only tallies: of each site, each subgroup, and all together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octfl.common.text import natural, some
from octfl.data.subgroups import MAX_SUBGROUPS, value_key
from octfl.evaluation.measures import differences_of, scores_of
from octfl.evaluation.scores import Basis, Comparison, Evaluation
from octfl.evaluation.tally import Rubric, Tally
from octfl.federation.evaluation import client
from octfl.federation.evaluation.messages import Census, Column, Enrolment, Group, Groups, GroupTally, Plan, Pooled
from octfl.federation.privacy.gate import MAX_LIST
from octfl.federation.protocol.records import Empty
from octfl.federation.server.aggregation import Sum
from octfl.federation.server.federation import Federation
from octfl.federation.settings import StudySettings

_PARTIAL = "Some classes are withheld, to protect a small group of patients."


def _column(federation: Federation, sites: Sequence[str], name: str) -> Column:
    """The values that the sites have named for a column, in one spelling each. Those of most sites are kept."""
    named = {site: federation.roster.greetings[site].subgroups.get(name, []) for site in sites}
    written = [value for values in named.values() for value in values]
    spellings = {value_key(value): value for value in reversed(written)}
    commonest = [key for key, _ in Counter(map(value_key, written)).most_common(MAX_SUBGROUPS)]
    keys = sorted(commonest, key=lambda key: natural(spellings[key]))
    held = {site: np.isin(keys, [value_key(value) for value in values]) for site, values in named.items()}
    families = np.arange(len(keys))
    for own in held.values():
        joined = np.isin(families, families[own])
        families[joined] = families[joined].min(initial=len(keys))
    return Column(
        name=name,
        values=[spellings[key] for key in keys],
        families=families.tolist(),
        site_families={site: families[own][0] for site, own in held.items() if own.any()},
    )


def _scores(vector: np.ndarray, rubric: Rubric, *, partial: bool) -> dict[str, Any] | None:
    tally = Tally.from_vector(vector, len(rubric.classes))
    if not tally.confusion.any():
        return None
    return scores_of(tally, rubric) | {"partial": partial, "notes": [_PARTIAL] if partial else []}


class _Evaluating:
    """One evaluation's exchanges with the sites that have enrolled."""

    def __init__(
        self, federation: Federation, enrolled: Sum[Enrolment], rubrics: Sequence[Rubric], *, rows_known: bool
    ) -> None:
        """Have the sites agree on what to withhold."""
        settings = federation.settings
        assert isinstance(settings, StudySettings)
        self._federation = federation
        self._rubrics = list(rubrics)
        self._sites = list(enrolled.each)
        self.columns = [_column(federation, self._sites, name) for name in settings.subgroups]
        small = federation.sum(client.count_small_classes, Empty(), self._sites).total
        plan = Plan(
            min_class_count=max(reply.min_class_count for reply in enrolled.each.values()),
            large={site: reply.patients.rows[:, 0] for site, reply in enrolled.each.items()},
            small=small.patients,
            left=small.left,
            rows_known=rows_known,
            columns=self.columns,
        )
        self.census: Sum[Census] = federation.sum(client.count_cells, plan, self._sites, items=len(self.columns))
        self._cells: list[Pooled] = [column.patients for column in self.census.total.columns]

    def _ranked(self, groups: list[Group]) -> Groups:
        """Give the groups their first and second histograms."""
        request = Groups(groups=groups, cells=self._cells)
        for _ in range(2):
            ranks = self._federation.sum(client.rank_scores, request, self._sites, items=len(groups)).total
            for group, total in zip(request.groups, ranks.groups, strict=True):
                group.histograms.append(total.histograms)
        return request

    def _tallies(self, request: Groups) -> list[GroupTally]:
        return self._federation.sum(client.tally_groups, request, self._sites, items=len(request.groups)).total.groups

    def pooled(self) -> tuple[dict[str, Any] | None, Comparison | None]:
        """The first model's scores on all cases, and how it compares with the second if there is one."""
        request = self._ranked([Group(model=number) for number in range(len(self._rubrics))])
        partial = bool(self.census.total.omits_cases)
        first, *others = (
            _scores(part.tally, rubric, partial=partial)
            for part, rubric in zip(self._tallies(request), self._rubrics, strict=True)
        )
        if not (others and others[0]):
            return first, None
        paired = self._federation.sum(client.compare_models, request, self._sites).total.moments
        return first, Comparison(scores=others[0], differences=differences_of(paired, self._rubrics))

    def by_subgroup(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The first model's scores for each value of each column. A value that is withheld whole is left out."""
        names = [(column.name, value) for column in self.columns for value in column.values]
        groups = [
            Group(column=number, value=value)
            for number, column in enumerate(self.columns)
            for value in range(len(column.values))
        ]
        tallies = []
        for start in range(0, len(groups), MAX_LIST):
            tallies += self._tallies(self._ranked(groups[start : start + MAX_LIST]))
        found: dict[str, dict[str, dict[str, Any]]] = {column.name: {} for column in self.columns}
        for (column, value), part in zip(names, tallies, strict=True):
            scores = _scores(part.tally, self._rubrics[0], partial=bool(part.partial))
            if scores:
                found[column][value] = scores
        return found


def _notes_on_columns(sites: Sequence[str], columns: Sequence[Column]) -> list[str]:
    notes = []
    for column in columns:
        lacking = [site for site in sites if site not in column.site_families]
        if lacking:
            notes.append(
                f"The subgroups by '{column.name}' leave out {some(lacking)}. A site gives only the columns that its "
                "reading options list under 'subgroups', and only values that enough of its patients share."
            )
    return notes


def evaluate_at_sites(
    federation: Federation,
    enrolled: Sum[Any],
    rubrics: Sequence[Rubric],
    bases: Mapping[str, Basis],
    *,
    rows_known: bool,
) -> Evaluation:
    """Pool the results of the sites that have scored their cases.

    Args:
        enrolled: The sum of a step that ends in `client.enrol`.
        rubrics: One for each model that the sites have scored.
        bases: What each site's cases are.
        rows_known: Whether the run has already published each site's confusion matrix on these cases.
    """
    evaluating = _Evaluating(federation, enrolled, rubrics, rows_known=rows_known)
    pooled, comparison = evaluating.pooled()
    if pooled:
        pooled["unlabelled"] = enrolled.total.unlabelled
    sites = {}
    for site, census in evaluating.census.each.items():
        scores = census.own and _scores(census.own.values, rubrics[0], partial=census.partial)
        if scores:
            sites[site] = scores
    return Evaluation(
        pooled=pooled,
        sites=sites,
        subgroups=evaluating.by_subgroup(),
        bases=dict(bases),
        comparison=comparison,
        notes=_notes_on_columns(list(enrolled.each), evaluating.columns),
    )
