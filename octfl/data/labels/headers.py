"""Telling from a table's header row what each column holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from octfl.common.text import fold, whole, words
from octfl.data.labels import redcap
from octfl.data.labels.sheets import tidy
from octfl.data.options import Role
from octfl.data.readers.frame import EYE_WORDS

_NAMES: dict[Role, list[set[str]]] = {  # a name in an earlier set outranks those in later ones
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
_LIKELY: dict[Role, list[set[str]]] = {  # these count only if one column has the name, and its cells bear it out
    "label": [{"dx", "finaldiagnosis"}],
    "patient": [{"mrn", "participantid"}, {"recordid"}],
    "eye": [{"os/od", "od/os", "osod", "odos", "r/l", "l/r", "left/right", "right/left", "side", "studyeye"}],
    "visit": [
        {"scandate", "octdate", "studydate", "acquisitiondate", "imagingdate", "dateofscan"},
        {"visit", "visitdate", "dateofvisit", "examdate", "examinationdate", "dateofexam"},
    ],
}
MAX_COLUMNS, _LONGEST_HEADER = 2**14, 1024
_OWN_EXPORT = {"file", "frame", "originallabel", "label", "source"}
_SURE_EYES = {"od", "os", "right", "left"}  # `re` in a header is more often that of `re-graded`


def _key(name: str) -> str:
    return fold(name[:_LONGEST_HEADER]).strip("#*:")


@dataclass(eq=False)
class Column:
    """One column, or the columns of one REDCap checkbox field. `places` maps each position to its choice, if any."""

    name: str
    places: dict[int, str | None] = field(default_factory=dict)
    described: redcap.Field | None = None

    @property
    def names(self) -> list[str]:
        """Its header, and the question that the data dictionary gives for it."""
        return [self.name, self.described.question] if self.described else [self.name]

    @cached_property
    def _keys(self) -> set[str]:
        return set(map(_key, self.names))

    def is_named(self, keys: set[str]) -> bool:
        """Tell whether it has one of some folded names."""
        return not keys.isdisjoint(self._keys)

    def cell(self, row: list[str], kept: frozenset[str] = frozenset()) -> str:
        """Return the text in `row`: a code's choice, unless it is one of `kept`, or the ticked choices."""
        texts = []
        for place, choice in self.places.items():
            text = tidy(row[place]) if place < len(row) else ""
            if text and (choice is None or redcap.is_ticked(text)):
                text = choice or text
                coded = self.described and fold(text) not in kept
                texts.append(redcap.choice_text(whole(text), self.described) if coded else text)
        return " + ".join(texts)

    def side(self) -> tuple[str, str, str] | None:
        """Split a header such as `Diagnosis OD` into its eye, the word for that, and the rest."""
        found = [word for word in words(self.name[:200]) if word not in ("eye", "eyes")]
        sides = [word for word in found if word in EYE_WORDS]
        if len({EYE_WORDS[word] for word in sides}) != 1 or EYE_WORDS[sides[0]] == "B":
            return None
        return EYE_WORDS[sides[0]], sides[0], "".join(word for word in found if word not in sides)


def _columns(cells: list[str], dictionary: Mapping[str, redcap.Field]) -> list[Column]:
    columns: dict[object, Column] = {}
    for place, cell in enumerate(cells):
        name, choice = redcap.checkbox(cell) or (cell, None)
        column = columns.setdefault(name if choice else place, Column(name, described=dictionary.get(name)))
        column.places[place] = choice
    return list(columns.values())


class Header:
    """What a row would mean as the table's header.

    Attributes:
        found: The columns that could have each role.
        likely: The roles whose column is known only by a less usual name.
        by_eye: The label column of each eye, if the table has those.
        record: The column of REDCap's record id, if any.
        own_export: Whether `octfl labels export` wrote the table, so that the site's `columns` do not apply.
    """

    def __init__(
        self, row: list[str], chosen: Mapping[Role, str | None], dictionary: Mapping[str, redcap.Field]
    ) -> None:
        if len(row) > MAX_COLUMNS:
            raise ValueError(f"it is past the limit of {MAX_COLUMNS:,} columns")
        self.cells = [tidy(cell) for cell in row]
        self.columns = _columns(self.cells, dictionary)
        self.own_export = set(map(_key, self.cells)) >= _OWN_EXPORT
        self.chosen = {} if self.own_export else chosen
        self.event, self.instance = (self._named([names])[:1] for names in (redcap.EVENT, redcap.INSTANCE))
        self.from_redcap = bool(dictionary or self.event or self.instance or self._checkboxes())
        self.found: dict[Role, list[Column]] = {}
        self.likely: set[Role] = set()
        taken = {_key(name) for name in self.chosen.values() if name}
        for role, usual in _NAMES.items():
            if name := self.chosen.get(role):
                self._find(
                    role, self._named([{_key(name)}]) or (self._of_eyes({_key(name)}) if role == "label" else [])
                )
            elif role not in self.chosen:
                self._find(role, self._named(names - taken for names in usual))
                if role not in self.found:
                    self._guess(role, taken, next(iter(dictionary), ""))
        self.by_eye = self._by_eye()
        by_name = self._named([{_key(name)} for name in [*list(dictionary)[:1], "recordid"]])
        self.record = (by_name or self.found.get("patient") or self.columns)[:1] if self.from_redcap else []

    def _find(self, role: Role, columns: list[Column]) -> None:
        if columns:
            self.found[role] = columns

    def _named(self, ranks: Iterable[set[str]]) -> list[Column]:
        return next(filter(None, ([c for c in self.columns if c.is_named(names)] for names in ranks)), [])

    def _checkboxes(self) -> list[Column]:
        return [column for column in self.columns if any(column.places.values())]

    def _of_eyes(self, stems: set[str]) -> list[Column]:
        """Find the first column that is one eye's, and has one of `stems` as the rest of its header."""
        return [column for column in self.columns if (side := column.side()) and side[2] in stems][:1]

    def _guess(self, role: Role, taken: set[str], record: str) -> None:
        if role == "patient" and "file" in self.found:  # a record may then be a scan, and no person
            return
        ranks = [*_LIKELY.get(role, []), *([{_key(record)}] if role == "patient" and record else [])]
        columns = self._named(names - taken for names in ranks)
        if role == "label" and not columns:
            columns = self._of_eyes(set().union(*_NAMES[role], *_LIKELY[role]))
        if len(columns) == 1:
            self.found[role] = columns
            self.likely.add(role)

    def _by_eye(self) -> dict[str, Column]:
        if not (side := self.found["label"][0].side() if "label" in self.found else None):
            return {}
        eye, word, stem = side
        twins = {s[0]: c for c in self.columns if (s := c.side()) and s[2] == stem and s[0] != eye}
        return {eye: self.found["label"][0], **twins} if twins or word in _SURE_EYES else {}

    @property
    def usable(self) -> bool:
        """Whether it names scans, and has labels or else nothing but what describes the scans."""
        if "label" in self.found:
            return "file" in self.found or "patient" in self.found
        described = "file" in self.found and len(self.found) > 1 and not self.chosen.get("label")
        return described and ("label" in self.chosen or len(self.found) == sum(map(bool, self.cells)))

    def ignored(self) -> list[Column]:
        """List the columns that would have a role which the site has set to null."""
        roles = [role for role, name in self.chosen.items() if name is None]
        names = set().union(*(names for role in roles for names in (*_NAMES[role], *_LIKELY.get(role, []))))
        return [column for column in self.columns if column.is_named(names)]
