"""Settings that people write, and errors that name the wrong one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator

from octfl.common.errors import InputError
from octfl.common.text import shortened, suggest
from octfl.storage.files import read_mapping, write_yaml

ModelT = TypeVar("ModelT", bound=BaseModel)
PARTIAL = object()
"""The context for checking some of a run's settings alone, when others may still come from elsewhere."""


def listed(value: object) -> object:
    """Let `a, b` stand for the list `[a, b]`."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def flag(value: object) -> object:
    """Let the texts `true` and `false` stand for those values, in a setting that has other choices too."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    return value


Names = Annotated[list[str], BeforeValidator(listed)]


class Strict(BaseModel):
    """Settings that people write: a name that is not known is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class LocalFile(Strict):
    """Settings in a YAML file that may name paths."""

    format_version: ClassVar[int]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the file. Relative paths in it start from its own folder."""
        return validated(cls, read_mapping(path, cls.format_version), path, context=path.absolute().parent)

    def write(self, path: Path) -> None:
        """Write the file, without comments."""
        write_yaml(path, self.model_dump(mode="json"), self.format_version)

    @field_validator("*")
    @classmethod
    def _anchored(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict):
            return {key: cls._anchored(item, info) for key, item in value.items()}
        return (info.context or Path.cwd()) / value.expanduser() if isinstance(value, Path) else value


def validated(kind: type[ModelT], values: Mapping[str, Any], where: object, context: object = None) -> ModelT:
    """Build settings, or say which one is wrong and what would be right."""
    try:
        return kind.model_validate(values, context=context)
    except ValidationError as errors:
        error = errors.errors()[0]
    name = str(error["loc"][0]) if error["loc"] else ""
    if error["type"] == "extra_forbidden":
        raise InputError(f"{where}: there is no setting '{name}'. {suggest(name, kind.model_fields)}")
    if error["type"] == "missing":
        raise InputError(f"{where}: '{name}' is missing. Add it.")
    if error["type"] == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        advice = suggest(str(error["input"]), choices)
    elif error["type"] == "string_pattern_mismatch":
        advice = kind.model_fields[name].description or ""
    else:
        rule = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        advice = f"{rule[0].upper()}{rule[1:]}."
    given = shortened(repr(error["input"]), 200)
    raise InputError(f"{where}: '{name}' cannot be {given}. {advice}" if name else f"{where}: {advice}")
