"""REDCap's exports: the data dictionary, checkbox columns, and the rows of repeating forms."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from octfl.common.text import fold
from octfl.data.grouping import first, only
from octfl.data.labels.sheets import cell_at, open_sheets, tidy

EVENT = {"redcapeventname", "eventname"}
INSTANCE = {"redcaprepeatinstance", "repeatinstance"}
_DICTIONARY_HEADERS = (  # as the web page and the API write them
    {"variable/fieldname", "fieldname"},
    {"fieldlabel"},
    {"fieldtype"},
    {"choices,calculations,orsliderlabels", "selectchoicesorcalculations"},
)
_CHECKBOX = re.compile(r"(.+?)___(\w+)|(.+?) ?\(choice=(.+)\)", re.DOTALL)
_UNTICKED = {"", "0", "unchecked", "false", "no", "n", "-", "nan"}
# The missing-data codes that REDCap offers every project, which are HL7's null flavours. A project can add its own.
_MISSING_CODE = re.compile(r"(?:.* \()?(?:NI|INV|UNK|NASK|ASKU|NAVU?|MSK|NA|NP|Q[SI]|TRC|UNC|DER|[PN]INF|OTH)\)?", re.I)


class Field(NamedTuple):
    """A field of the data dictionary: the question that its form shows, and the text of each choice by its code."""

    question: str
    choices: dict[str, str]

    def choice_text(self, code: str) -> str:
        """Return the text of a choice, or the code itself if the field has no such choice."""
        return self.choices.get(_code(code), code)


def is_missing_code(cell: str, field: Field | None) -> bool:
    """Tell whether a cell holds a missing-data code, raw or as `Not asked (NASK)`.

    A field with choices can hold nothing else that is not among them.
    """
    if field and field.choices:
        return _code(cell) not in field.choices and fold(_without_html(cell)) not in map(fold, field.choices.values())
    return bool(_MISSING_CODE.fullmatch(cell))


def _without_html(text: str) -> str:
    return " ".join(re.sub(r"</?[a-zA-Z][^<>]*>", " ", text).split())


def _code(text: str) -> str:
    """Spell a choice's code as the header of its checkbox does."""
    return re.sub(r"\W", "_", text.strip().lower())


def _field(question: str, field_type: str, listed_choices: str) -> Field:
    """Parse a field, whose choices are listed as `1, CNV | 2, DME`."""
    choices = {}
    if field_type in ("radio", "dropdown", "checkbox"):
        for choice in listed_choices.split("|"):
            code, comma, text = choice.partition(",")
            if comma:
                choices[_code(code)] = _without_html(text)
    return Field(_without_html(question), choices)


def read_dictionary(path: Path) -> dict[str, Field]:
    """Read a data dictionary's fields, by name. The first is the record's id."""
    for sheet in open_sheets(path):
        rows = sheet.rows()
        header = [fold(tidy(cell)) for cell in next(rows, [])]
        positions = [index for names in _DICTIONARY_HEADERS for index, cell in enumerate(header) if cell in names]
        if len(positions) == len(_DICTIONARY_HEADERS):
            fields = {}
            for row in rows:
                name, *definition = (cell_at(row, position) for position in positions)
                fields[name] = _field(*definition)
            return fields
    raise ValueError("it lacks the columns of a REDCap data dictionary")


def find_dictionary(table: Path) -> Path | None:
    """Find the one data dictionary that lies beside a table, under the name that REDCap gives it."""
    beside = table.parent.iterdir() if table.is_file() else ()
    found = [path for path in beside if re.fullmatch(r"(?![.~]).*datadictionary.*\.(csv|xlsx)", fold(path.name))]
    return found[0] if len(found) == 1 and found[0] != table else None


def checkbox(header: str) -> tuple[str, str] | None:
    """Return the field and the choice of a checkbox's column, which is headed `dx___1` or `Dx (choice=CNV)`."""
    found = _CHECKBOX.fullmatch(header) if len(header) < 1000 else None
    return (found[1] or found[3], found[2] or found[4]) if found else None


def is_ticked(cell: str) -> bool:
    """Tell whether a checkbox's cell says that it is ticked."""
    return fold(cell) not in _UNTICKED


def _scopes(row: dict[str, str], role: str) -> list[tuple[str, ...]]:
    """List the sets of rows that share this row's value for a role, narrowest first."""
    record = role, row["record"]
    event = *record, row.get("event", "")
    return [event, record] if role in ("patient", "eye") else [event]


def fill_from_other_forms(rows: Sequence[dict[str, str]]) -> None:
    """Fill in each row's blank patient, eye, visit and file from the record's other rows, where those agree.

    REDCap gives each repeating form rows of its own, and leaves the fields of all other forms blank there. Only the
    patient and the eye carry over from one event to another.
    """
    roles = [role for role in ("patient", "eye", "visit", "file") if rows and role in rows[0]]
    values: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for row in rows:
        for role in roles:
            if row[role] and not row.get("instance"):
                for scope in _scopes(row, role):
                    values[scope].add(row[role])
    for row in rows:
        for role in roles:
            if not row[role]:
                shared = first(values.get(scope) for scope in _scopes(row, role))
                row[role] = only(shared or ()) or ""
