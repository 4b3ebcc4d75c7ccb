"""An inventory in words and tables: the sites' labels side by side, and the drafted `class_map`."""

from typing import NamedTuple

import yaml

from octfl.common.text import fold, printable, table
from octfl.data.class_map import ClassMap
from octfl.data.devices import DEVICES
from octfl.data.grouping import group_by
from octfl.data.holdings import Counts, StudyHoldings
from octfl.storage.versions import Version

DRAFT = "class_map.yaml"
_LEFT_OUT = "left out"


class Label(NamedTuple):
    """One site's word for a class, and its counts unless they are withheld."""

    word: str
    counts: Counts | None
    unsettled: bool


def side_by_side(holdings: StudyHoldings) -> dict[str, dict[str, list[Label]]]:
    """Arrange the sites' labels by what the draft makes of them, and then by site."""
    draft = ClassMap(holdings.class_map)
    unsettled = {fold(name) for name in holdings.mismatches if not draft.names(name)}

    def meaning(word: str) -> str:
        return " or ".join(draft.classes_of(word)) or _LEFT_OUT

    by_site = {
        name: group_by(
            (Label(word, counts, fold(word) in unsettled) for word, counts in site.classes.items()),
            lambda label: meaning(label.word),
        )
        for name, site in holdings.sites.items()
    }
    meanings = sorted(
        {name for groups in by_site.values() for name in groups}, key=lambda name: (name == _LEFT_OUT, name)
    )
    return {name: {site: groups.get(name, []) for site, groups in by_site.items()} for name in meanings}


def by_device(holdings: StudyHoldings) -> dict[str, list[Counts | None]]:
    """Give each site's counts for each device that any site has."""
    sites = holdings.sites.values()
    present = [device for device in DEVICES if any(device in site.devices for site in sites)]
    return {device: [site.devices.get(device) for site in sites] for device in present}


def draft_file(holdings: StudyHoldings) -> str:
    """Write the draft as a file for `--config`."""
    content = {"format": int(Version.SETTINGS), "class_map": holdings.class_map}
    has_lists = any(isinstance(target, list) for target in holdings.class_map.values())
    inline = None if has_lists else False  # None writes only the innermost collections on one line
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_flow_style=inline)


def _in_brief(label: Label) -> str:
    return f"{label.word} {label.counts.scans:,}" if label.counts else f"{label.word} (withheld)"


def describe_holdings(holdings: StudyHoldings) -> list[str]:
    """Put an inventory into lines of text."""
    sites = holdings.sites.values()
    rows: list[list[object]] = [["", *holdings.sites]]
    for unit in ("scans", "eyes", "patients"):
        rows.append([unit, *(getattr(site.total, unit, None) or "–" for site in sites)])
    rows.append(["scans held back", *(site.held_back.scans if site.held_back else "–" for site in sites)])
    rows.append(["scans without label", *(site.unlabelled.scans if site.unlabelled else "–" for site in sites)])
    for meaning, by_site in side_by_side(holdings).items():
        rows.append([meaning, *(", ".join(map(_in_brief, labels)) or "–" for labels in by_site.values())])
    lines = [table(rows), "", *(printable(f"'{name}' {cause}.") for name, cause in holdings.mismatches.items())]
    if holdings.mismatches:
        return [*lines, f"Confirm the draft in the run's {DRAFT}, and give that file to a job as --config."]
    return [*lines, "No label stands in the way of training."]
