"""The options for reading a site's export. They are the site's own, and no job can set them."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from octfl.common.errors import InputError
from octfl.common.text import suggest, two_spellings
from octfl.data.labels.patterns import PathPattern
from octfl.data.readers.frame import Crop
from octfl.storage.files import read_mapping
from octfl.storage.validation import LocalFile, Names, validated
from octfl.storage.versions import Version

READING_FILE = "reading.yaml"
Role = Literal["file", "label", "patient", "frame", "eye", "visit", "split"]
MAX_PATTERN = 1024
Patterns = Annotated[
    list[Annotated[str, Field(max_length=MAX_PATTERN)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]


class Unsettled(InputError):
    """An error that reading options may solve. `options` are the likeliest to do so."""

    def __init__(self, message: str, **options: Any) -> None:
        super().__init__(message)
        self.options = options


class Reading(LocalFile):
    """A site's reading options. `site_templates/site.yaml` explains each field."""

    format_version = Version.READING_OPTIONS

    labels: Path | None = None
    sheet: str | None = None
    columns: dict[Role, str | None] = {}
    ignore_columns: Patterns = []
    dictionary: Path | None = None
    eyes: dict[str, Literal["OD", "OS", "OU"]] = {}
    day_first: bool | None = None
    visit_within_days: int = Field(default=0, ge=0)
    spellings: dict[str, str | None] = {}
    classes: Names | None = None
    subgroups: Names = []
    class_level: int | None = Field(default=None, ge=1)
    path_pattern: str | None = None
    id_level: int | None = Field(default=None, ge=0)
    crop: Crop | None = None
    skip_files: Patterns = []
    skip_series: Patterns = []
    load_burned_in: bool = False
    load_secondary_captures: bool = False
    load_circle_scans: bool = False
    classify_flawed: bool = False

    @field_validator("crop", mode="before")
    @classmethod
    def _margins(cls, crop: object) -> object:
        if not isinstance(crop, dict | Crop | None):
            raise ValueError("give the pixels to cut from each side, as in {left: 496, bottom: 100}")
        if isinstance(crop, dict):
            names = [field.name for field in fields(Crop)]
            for name in crop:
                if name not in names:
                    raise ValueError(f"it has no '{name}'. {suggest(str(name), names).rstrip('.?')}")
        return crop

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        if two_spellings(classes or []):
            raise ValueError("it must list each class in one spelling")
        return classes

    @field_validator("path_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            PathPattern(pattern)
        return pattern

    def stored(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, as JSON with absolute paths."""
        values = self.model_dump(mode="json", include=set(Reading.model_fields), exclude_defaults=True)
        for name in values:
            value = getattr(self, name)
            if isinstance(value, Path):
                values[name] = str(value.absolute())
        return values

    def over(self, other: "Reading") -> "Reading":
        """Return these options, with `other`'s wherever they are left at their defaults."""
        changed = {
            name: getattr(self, name)
            for name, field in Reading.model_fields.items()
            if getattr(self, name) != field.default
        }
        return other.model_copy(update=changed)


def given_reading(file: str | PathLike[str] | None, labels: str | PathLike[str] | None = None) -> Reading:
    """Read a command's options from `file`, which may be a whole `site.yaml`. `labels` outranks its table."""
    reading = Reading()
    if file is not None:
        path = Path(file)
        values = read_mapping(path, max(Version.READING_OPTIONS, Version.SITE_CONFIG))
        is_site_config = {"data", "state"} <= values.keys()
        if is_site_config:
            values = {name: value for name, value in values.items() if name in Reading.model_fields}
        reading = validated(Reading, values, path, context=path.absolute().parent)
    return reading if labels is None else reading.model_copy(update={"labels": Path(labels)})


def reading_for(folder: Path, given: Reading | None) -> Reading:
    """Return the options in force for a data folder: `given`, over the folder's own `reading.yaml`."""
    path = folder / READING_FILE
    own = Reading.read(path) if path.is_file() else Reading()
    return given.over(own) if given else own
