"""What the top of the report says of a run that did not go smoothly: missed rounds and interruptions."""

from collections import defaultdict

from octfl.common.text import counted
from octfl.reporting.stored import StoredRun
from octfl.reporting.wording import listed, spans

_MOST_SITES = 4


def when(rounds: list[int], completed: int) -> str:
    """Name some rounds, of which 0 is the work before training and one past those `completed` is the closing."""
    during = {number for number in rounds if 0 < number <= completed}
    parts = []
    if 0 in rounds:
        parts.append("before training")
    if during:
        noun = "rounds" if len(during) > 1 else "round"
        parts.append(f"{noun} {spans(during)}")
    if max(rounds) > completed:
        parts.append("closing")
    return "; ".join(parts)


def _absences(run: StoredRun) -> list[str]:
    summary = run.summary
    rounds = defaultdict(list)
    for absence in summary.missing:
        rounds[absence.site].append(absence.round)
    outside = [site for site in rounds if site not in summary.sites]
    inside = [site for site in rounds if site in summary.sites]
    lines = [f"{listed(outside)} could not take part at all."] if outside else []
    if len(inside) > _MOST_SITES:
        return [*lines, f"{listed(inside)} missed part of the run."]
    return lines + [
        f"{site} missed part of the run ({when(rounds[site], summary.rounds_completed)})." for site in inside
    ]


def gaps(run: StoredRun) -> list[str]:
    """Sentences on the sites that were left out, and on the times that the run stopped and was resumed."""
    lines = _absences(run)
    stops = [stop.round for stop in run.interruptions]
    if stops:
        times = "once" if len(stops) == 1 else counted(len(stops), "time")
        planned = run.summary.rounds_planned or run.summary.rounds_completed
        lines.append(
            f"The run was interrupted {times} ({when(stops, planned)}), and resumed from its last saved round."
        )
    return lines
