"""Telling from a table's header row what each column holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from octfl.common.text import fold, whole, words
from octfl.data.grouping import first, only
from octfl.data.labels import redcap
from octfl.data.labels.sheets import cell_at, tidy
from octfl.data.options import Role
from octfl.data.readers.identifiers import LATERALITY_WORDS

_USUAL_NAMES: dict[Role, list[set[str]]] = {  # a name in an earlier set outranks those in later ones
    "file": [
        {"file"},
        {"filename", "filepath", "path", "image", "imagename", "imagefile", "imagepath", "sopinstanceuid"},
        {"volume", "folder"},
    ],
    "label": [{"label"}, {"class", "diagnosis", "disease"}],
    "patient": [{"patient"}, {"patientid", "subject", "subjectid"}],
    "frame": [{"frame"}, {"framenumber"}],
    "eye": [{"eye"}, {"laterality"}],
    "visit": [],
    "split": [{"split"}],
}
# These count only if exactly one column has the name, and its cells fit the role.
_GUESSED_NAMES: dict[Role, list[set[str]]] = {
    "label": [{"dx", "finaldiagnosis"}],
    "patient": [{"mrn", "participantid"}, {"recordid"}],
    "eye": [{"os/od", "od/os", "osod", "odos", "r/l", "l/r", "left/right", "right/left", "side", "studyeye"}],
    "visit": [
        {"scandate", "octdate", "studydate", "acquisitiondate", "imagingdate", "dateofscan"},
        {"visit", "visitdate", "dateofvisit", "examdate", "examinationdate", "dateofexam"},
    ],
}
JOINER = " + "
"""It joins ticked choices, and in the option `columns` the headers of a label with one column for each class."""
TICKS = {"1", "x", "y", "yes", "true", "checked", "ja", "wahr", "✓", "✔"}
MAX_COLUMNS = 2**14
_MAX_HEADER_LENGTH = 1024
_OWN_EXPORT = {"file", "frame", "originallabel", "label", "source"}
_UNMISTAKABLE_EYES = {"od", "os", "right", "left"}  # `re` in a header is more often that of `re-graded`


def _key(name: str) -> str:
    return fold(name[:_MAX_HEADER_LENGTH]).strip("#*:")


def _all_names(role: Role) -> set[str]:
    return set().union(*_USUAL_NAMES[role], *_GUESSED_NAMES.get(role, []))


class EyeHeader(NamedTuple):
    """A header such as `Diagnosis OD`, taken apart: the eye `R`, the word `od` and the stem `diagnosis`."""

    eye: str
    word: str
    stem: str


@dataclass(eq=False)
class Column:
    """One column, or several that each tick one choice, as those of a REDCap checkbox field do.

    Attributes:
        positions: The position of each of its cells in a row, with the checkbox's choice if it is one.
        definition: Its entry in the data dictionary.
        only_ticks: Whether a cell that is neither a tick nor the lack of one puts its choice in doubt, as `CNV?`.
        from_redcap: Whether it can hold REDCap's missing-data codes, which are read as blank.
        missing_codes: Those of them that `cell` has met.
    """

    name: str
    positions: dict[int, str | None] = field(default_factory=dict)
    definition: redcap.Field | None = None
    only_ticks: bool = False
    from_redcap: bool = False
    missing_codes: set[str] = field(default_factory=set)

    @property
    def names(self) -> list[str]:
        """Its header, and the question that the data dictionary gives for it."""
        return [self.name, self.definition.question] if self.definition else [self.name]

    @property
    def is_checkbox(self) -> bool:
        """Whether it is a REDCap checkbox field."""
        return any(self.positions.values())

    @cached_property
    def words(self) -> list[str]:
        """The words of its header."""
        return words(self.name[:200])

    @cached_property
    def eye_header(self) -> EyeHeader | None:
        """The parts of its header, if that names one eye."""
        eye_words = [word for word in self.words if word in LATERALITY_WORDS]
        eye = only({LATERALITY_WORDS[word] for word in eye_words})
        if eye is None or eye == "B":
            return None
        stem = "".join(word for word in self.words if word not in (*eye_words, "eye", "eyes"))
        return EyeHeader(eye, eye_words[0], stem)

    @cached_property
    def _keys(self) -> set[str]:
        return set(map(_key, self.names))

    def is_named(self, keys: set[str]) -> bool:
        """Tell whether it has one of some folded names."""
        return not keys.isdisjoint(self._keys)

    def cell(self, row: list[str], kept_codes: frozenset[str] = frozenset()) -> str:
        """Return its text in `row`, or its ticked choices. A code becomes its choice, unless it is in `kept_codes`."""
        texts = []
        for position, choice in self.positions.items():
            text = cell_at(row, position)
            if choice:
                doubt = "?" if self.only_ticks and fold(text) not in TICKS else ""
                text = choice + doubt if redcap.is_ticked(text) else ""
            if not text:
                continue
            if self.from_redcap and fold(text) not in kept_codes:
                if redcap.is_missing_code(whole(text), self.definition):
                    self.missing_codes.add(text)
                    continue
                if self.definition:
                    text = self.definition.choice_text(whole(text))
            texts.append(text)
        return JOINER.join(texts)


def _columns(cells: list[str], dictionary: Mapping[str, redcap.Field]) -> list[Column]:
    columns: dict[str | int, Column] = {}
    for position, cell in enumerate(cells):
        name, choice = redcap.checkbox(cell) or (cell, None)
        identity = name if choice else position  # the checkboxes of one field make one column
        column = columns.setdefault(identity, Column(name, definition=dictionary.get(name)))
        column.positions[position] = choice
    return list(columns.values())


def _record_id(cells: list[str], dictionary: Mapping[str, redcap.Field]) -> list[str]:
    """Name REDCap's first field, which is the record's id. Without a dictionary, it comes before REDCap's own keys."""
    if dictionary:
        return list(dictionary)[:1]
    return cells[:1] if len(cells) > 1 and cells[1].startswith("redcap_") else []


def _with_class_columns_joined(columns: list[Column], label: str | None) -> list[Column]:
    """Make one column of those that a label such as `CNV + DME + NORMAL` names, if each is there."""
    classes = {_key(name): name for name in " ".join((label or "").split()).split(JOINER)}
    members = [column for column in columns if _key(column.name) in classes]
    if not label or len(classes) < 2 or sorted(_key(column.name) for column in members) != sorted(classes):
        return columns
    joined = Column(label, only_ticks=True)
    joined.positions = {position: classes[_key(column.name)] for column in members for position in column.positions}
    return [*(column for column in columns if column not in members), joined]


class Header:
    """What a row would mean as the table's header.

    Attributes:
        chosen: The column names that the site's options give to roles.
        candidates: The columns that could have each role.
        guessed: The roles whose column is known only by a less usual name.
        by_eye: The label column of each eye, if the table has those.
        record: REDCap's column of the record id, if any. `event` and `instance` are its other keys.
        subgroups: The columns that scores may be reported by, under the names that the site's options give.
        own_export: Whether `octfl labels export` wrote the table, so that the site's `columns` do not apply.
    """

    def __init__(
        self,
        row: list[str],
        chosen: Mapping[Role, str | None],
        dictionary: Mapping[str, redcap.Field],
        subgroups: Iterable[str] = (),
    ) -> None:
        if len(row) > MAX_COLUMNS:
            raise ValueError(f"it is past the limit of {MAX_COLUMNS:,} columns")
        self.cells = [tidy(cell) for cell in row]
        self.columns = _columns(self.cells, dictionary)
        self.own_export = set(map(_key, self.cells)) >= _OWN_EXPORT
        self.chosen = {} if self.own_export else chosen
        self._record_id_names = [{_key(name)} for name in _record_id(self.cells, dictionary)]
        has_checkboxes = any(column.is_checkbox for column in self.columns)
        self.columns = _with_class_columns_joined(self.columns, self.chosen.get("label"))

        self.candidates: dict[Role, list[Column]] = {}
        self.guessed: set[Role] = set()
        for role in _USUAL_NAMES:
            self._find_candidates(role)
        self.by_eye = self._label_columns_by_eye()
        self.subgroups = {name: column for name in subgroups for column in self._named([{_key(name)}])[:1]}

        self.event = first(self._named([redcap.EVENT]))
        self.instance = first(self._named([redcap.INSTANCE]))
        self.from_redcap = bool(dictionary or self.event or self.instance or has_checkboxes)
        self.record = None
        if self.from_redcap:
            named = self._named([*self._record_id_names, {"recordid"}])
            self.record = first(named or self.candidates.get("patient") or self.columns)
        has_form_status = any(cell.endswith("_complete") or cell == "Complete?" for cell in self.cells)
        if self.from_redcap or has_form_status or self._named([{"recordid"}]):
            for column in self.columns:
                column.from_redcap = True

    def _named(self, ranked_names: Iterable[set[str]]) -> list[Column]:
        """Find the columns with a name in the first set that any column has."""
        for names in ranked_names:
            columns = [column for column in self.columns if column.is_named(names)]
            if columns:
                return columns
        return []

    def _first_for_one_eye(self, stems: set[str]) -> list[Column]:
        """Find the first column whose header is one of `stems` and an eye."""
        return [column for column in self.columns if column.eye_header and column.eye_header.stem in stems][:1]

    def _chosen_columns(self, role: Role) -> list[Column]:
        name = self.chosen[role]
        if not name:
            return []
        columns = self._named([{_key(name)}])
        if role == "label" and not columns:
            return self._first_for_one_eye({_key(name)})
        return columns

    def _guessed_columns(self, role: Role, taken: set[str]) -> list[Column]:
        ranked_names = _GUESSED_NAMES.get(role, [])
        if role == "patient":
            ranked_names = [*ranked_names, *self._record_id_names]
        columns = self._named(names - taken for names in ranked_names)
        if role == "label" and not columns:
            columns = self._first_for_one_eye(_all_names(role))
        return columns if len(columns) == 1 else []

    def _find_candidates(self, role: Role) -> None:
        """Find a role's columns by the site's choice, or else by a usual name, or else by a guess."""
        if role in self.chosen:
            columns = self._chosen_columns(role)
        else:
            taken = {_key(name) for name in self.chosen.values() if name}
            columns = self._named(names - taken for names in _USUAL_NAMES[role])
            if not columns:
                columns = self._guessed_columns(role, taken)
                if columns:
                    self.guessed.add(role)
        if columns:
            self.candidates[role] = columns

    def _label_columns_by_eye(self) -> dict[str, Column]:
        label_column = first(self.candidates.get("label", []))
        if label_column is None or label_column.eye_header is None:
            return {}
        eye, word, stem = label_column.eye_header
        by_eye = {eye: label_column}
        for column in self.columns:
            other = column.eye_header
            if other and other.stem == stem and other.eye != eye:
                by_eye[other.eye] = column
        return by_eye if len(by_eye) > 1 or word in _UNMISTAKABLE_EYES else {}

    @property
    def filled_cells(self) -> int:
        """The number of its cells that are not blank."""
        return sum(map(bool, self.cells))

    @property
    def usable(self) -> bool:
        """Whether it names scans, and has either labels or nothing but columns that describe the scans."""
        roles = self.candidates.keys()
        if "label" in roles:
            return "file" in roles or "patient" in roles
        in_use = {columns[0] for columns in self.candidates.values()} | set(self.subgroups.values())
        if self.subgroups and "patient" in roles and len(in_use) == self.filled_cells:
            return True
        if "file" not in roles or len(in_use) == 1:
            return False
        if "label" in self.chosen:
            return not self.chosen["label"]
        return len(in_use) == self.filled_cells

    def ignored(self) -> list[Column]:
        """List the columns that would have a role which the site has set to null."""
        names = {name for role, chosen in self.chosen.items() if chosen is None for name in _all_names(role)}
        return [column for column in self.columns if column.is_named(names)]
