"""The settings of `inventory`."""

from pydantic import field_validator

from octfl.data.class_map import ClassMap
from octfl.data.devices import DEVICES
from octfl.federation.settings import RunSettings


class InventorySettings(RunSettings):
    """The settings of `inventory`. It counts by each site's own labels, and its draft goes on from `class_map`."""

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        return classes  # the sites may hold only one class

    @property
    def mapping(self) -> ClassMap:
        return ClassMap()

    @property
    def network(self) -> str:
        return ""

    def dimensions(self) -> dict[str, int]:
        return super().dimensions() | {"devices": len(DEVICES)}
