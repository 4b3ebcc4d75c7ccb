"""The values that scores may be reported by, such as a scan's sex, age band or device."""

import re
from collections import defaultdict
from collections.abc import Sequence

from octfl.common.text import fold, words
from octfl.data.cases import patient_groups
from octfl.data.records import Scan

MAX_SUBGROUPS = 12
"""The most values of one column that are reported."""
MAX_VALUE_LENGTH = 40
_SYNONYMS = {"female": "f", "male": "m", "od": "r", "right": "r", "os": "l", "left": "l"}
_OLDEST_BAND = 90


def value_key(value: str) -> str:
    """What is equal for the ways in which sites write one value, such as `F` and `female`."""
    key = "".join(value.casefold().replace("–", "-").split())
    return _SYNONYMS.get(key, key)


def banded(column: str, cell: str) -> str:
    """A cell as a subgroup's value. An age becomes its decade."""
    if "age" not in words(column) or not re.fullmatch(r"\d{1,3}([.,]\d+)?", cell):
        return cell
    decade = int(float(cell.replace(",", "."))) // 10 * 10
    return f"{_OLDEST_BAND} or more" if decade >= _OLDEST_BAND else f"{decade}-{decade + 9}"


def value_of(scan: Scan, column: str) -> str | None:
    """The scan's value, if the site allows the column and the scan has one."""
    return scan.subgroups.get(fold(column)) if scan.subgroups else None


def common_values(scans: Sequence[Scan], column: str, least: int) -> list[str]:
    """List the commonest of the short values that `least` patients share. Any other could identify someone."""
    patients = defaultdict(set)
    spellings: dict[str, str] = {}
    for scan, patient in zip(scans, patient_groups(list(scans)).tolist(), strict=True):
        value = value_of(scan, column)
        if value and len(value) <= MAX_VALUE_LENGTH:
            patients[spellings.setdefault(value_key(value), value)].add(patient)
    commonest = sorted(patients, key=lambda value: -len(patients[value]))[:MAX_SUBGROUPS]
    return sorted(value for value in commonest if len(patients[value]) >= least)
