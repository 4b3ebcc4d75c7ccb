"""The result of the job `inventory`, as `summary.json` holds it."""

from pydantic import BaseModel

from octfl.data.class_map import ClassMapSetting


class Counts(BaseModel):
    """Some of a site's scans. `eyes` counts those of scans whose eye is known, and is None if none is."""

    scans: int
    eyes: int | None
    patients: int


class SiteHoldings(BaseModel):
    """What one site holds, under its own labels. A count is None where it is zero or withheld."""

    total: Counts | None
    held_back: Counts | None
    unlabelled: Counts | None
    classes: dict[str, Counts | None]
    devices: dict[str, Counts]


class StudyHoldings(BaseModel):
    """What all sites hold.

    Attributes:
        mismatches: What is wrong with each label that would stop training.
        class_map: A draft that settles those of them which have a likely remedy.
    """

    sites: dict[str, SiteHoldings]
    mismatches: dict[str, str]
    class_map: ClassMapSetting
