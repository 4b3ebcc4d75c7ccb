"""`octfl labels suspects`: a run's list of doubts, brought up to date with the site's files and people's decisions."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from octfl.audit.doubts import Ranked, read_doubts
from octfl.audit.identity import identify, read_index
from octfl.audit.lapsing import present_scans, source_label_changed
from octfl.audit.ledger import Ledger, find_run, replay
from octfl.audit.log import read_log, require_log
from octfl.audit.proposal import NO_LABEL
from octfl.common.progress import log
from octfl.common.text import counted, fold

Places = dict[str, tuple[str, int]]
"""The file and frame of each scan id."""


@dataclass(frozen=True)
class Suspect:
    """One scan's row in the list.

    Attributes:
        label: The recorded label, or a person's.
        likely_label: The likeliest other class.
        doubt: The estimated probability that `label` is wrong, or 0 once a person has decided on it.
    """

    file: str
    frame: int
    label: str
    likely_label: str
    doubt: float


def _as_judged(ledger: Ledger, row: Ranked, place: tuple[str, int]) -> Suspect:
    """Name the label that the run judged in the site's own word, unless a person had changed it."""
    classes = list(ledger.classes.values())
    source = ledger.sources[row.scan].label or ""
    is_source = row.label == NO_LABEL or ledger.class_map.class_of(source) == classes[row.label]
    return Suspect(*place, source if is_source else classes[row.label], classes[row.likely], round(row.doubt, 6))


def _as_decided(ledger: Ledger, suspect: Suspect, label: str) -> Suspect:
    """Put a person's label in place of the judged one. If they chose the likely class, the two change places."""
    chose_likely = fold(ledger.class_map.class_of(label) or label) == fold(suspect.likely_label)
    return replace(suspect, label=label, likely_label=suspect.label if chose_likely else suspect.likely_label, doubt=0)


def _unchanged_places(state: Path, ledger: Ledger, places: Places) -> Places:
    """Find where those scans are now, leaving out each that is gone, or has another picture or recorded label."""
    scans = present_scans(state)
    if scans is None:
        return places
    unchanged = {
        scan: (now.file, now.frame)
        for scan, now in zip(identify(state, scans), scans, strict=True)
        if scan in places
        and now.pixel_hash == ledger.sources[scan].image
        and not source_label_changed(ledger, scan, now)
    }
    if len(unchanged) < len(places):
        log.warning(
            "The list leaves out %s whose file or recorded label has changed since the run. Run the check again.",
            counted(len(places) - len(unchanged), "scan"),
        )
    return unchanged


def list_suspects(state: str | PathLike[str], *, run: str | None = None) -> list[Suspect]:
    """List a site's labels from most to least doubtful. The first 5% are in the review queue.

    The slices of an eye or volume with one label stand together. Scans that were held back, that the check could not
    judge, or that a later run found removed or replaced, are left out. Unless a run is named, so are those that have
    changed or been excluded since, and labels that a person has decided on come last.

    Args:
        state: The site's state folder.
        run: A run that made the label check, whose list is given as it was. By default, the latest run.
    """
    folder = Path(state)
    require_log(folder)
    listed_run = find_run(folder, run)
    rows = read_doubts(folder, listed_run)
    ledger = replay(read_log(folder), listed_run)
    index = read_index(folder)
    places = {row.scan: index[row.scan].place for row in rows if row.scan in index and ledger.still_held(row.scan)}
    if run is None:
        places = _unchanged_places(folder, ledger, places)
    suspects = {row.scan: _as_judged(ledger, row, places[row.scan]) for row in rows if row.scan in places}
    if run is not None:
        return list(suspects.values())

    decided = {scan: ledger.given(scan) for scan in suspects if ledger.decided(scan)}
    undecided = [suspect for scan, suspect in suspects.items() if scan not in decided]
    return undecided + [_as_decided(ledger, suspects[scan], label) for scan, label in decided.items() if label]
