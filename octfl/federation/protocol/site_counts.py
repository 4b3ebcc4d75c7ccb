"""The counts behind each site's own score. The gate withholds small classes, so these also say what it left out."""

from typing import Annotated, Self

from pydantic import model_validator

from octfl.federation.protocol.records import Record
from octfl.federation.protocol.statistics import Aggregate, CountTable, Shape


class SiteCounts(Record):
    """How the final model does on one site's labelled cases. A scan with a label of its own is a case of one.

    Attributes:
        held_back: Whether they are the cases of held-back patients.
        scans: How many there are.
        eyes: How many of those are whole volumes or eyes.
        table: Counts by label (rows) and prediction (columns), for the classes that may be reported.
        rest: The cases of the other classes together, and how many of them the model got right.
    """

    held_back: bool
    scans: int
    eyes: int = 0
    table: Annotated[CountTable, Shape("classes", "classes")]
    rest: Annotated[Aggregate | None, Shape(1)]

    @property
    def counted(self) -> int:
        """The number of cases that the gate let through."""
        return int(self.table.rows.sum() + (self.rest.count if self.rest else 0))

    @property
    def right(self) -> int:
        """How many of those the model got right."""
        return int(self.table.rows.trace() + (self.rest.values.sum() if self.rest else 0))

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        rows = self.table.rows
        are_counts = rows.dtype.kind == "i" and (rows >= 0).all()
        rest_fits = not self.rest or 0 <= self.rest.values.sum() <= self.rest.count <= self.scans
        if not (are_counts and rest_fits and self.counted <= self.scans):
            raise ValueError("the counts do not add up")
        return self
