"""The counts behind each site's own score. The gate withholds small classes, so these also say what it left out."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import model_validator

from octfl.audit.store import NO_LABEL
from octfl.federation.client.gate import Aggregate, CountTable, Shape
from octfl.federation.client.site import Site
from octfl.federation.protocol.records import Record
from octfl.training.loop import count_table


class SiteCounts(Record):
    """How the final model does on one site's labelled scans.

    Attributes:
        held_back: Whether they are the scans of held-back patients.
        scans: How many there are.
        table: Counts by label (rows) and prediction (columns), for the classes that may be reported.
        rest: The scans of the other classes together, and how many of them the model got right.
    """

    held_back: bool
    scans: int
    table: Annotated[CountTable, Shape("classes", "classes")]
    rest: Annotated[Aggregate | None, Shape(1)]

    @property
    def counted(self) -> int:
        """The number of scans that the gate let through."""
        return int(self.table.rows.sum() + (self.rest.count if self.rest else 0))

    @property
    def right(self) -> int:
        """How many of those the model got right."""
        return int(self.table.rows.trace() + (self.rest.values.sum() if self.rest else 0))

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        rows, rest = self.table.rows, self.rest
        sound = rows.dtype.kind == "i" and (rows >= 0).all()
        if not sound or (rest and not 0 <= rest.values.sum() <= rest.count <= self.scans) or self.counted > self.scans:
            raise ValueError("the counts do not add up")
        return self


def has_held_back(site: Site[Any]) -> bool:
    """Whether the site holds back enough labelled scans for a score to leave."""
    return bool((site.labels.held_back != NO_LABEL).sum() >= site.min_class_count)


def count_answers(site: Site[Any], labels: np.ndarray, predictions: np.ndarray, *, held_back: bool) -> SiteCounts:
    """Count the predictions against the labels, both (N,), for the scans that have a label.

    Classes that are too small to report are pooled. If the pool is too small as well, the next smallest class joins
    it (complementary suppression), so that the score covers every scan and no subtraction gives a small class's. That
    cannot be done for held-back scans, whose rows each evaluation has already sent.
    """
    labelled = labels != NO_LABEL
    rows = count_table(labels[labelled], predictions[labelled], site.classes)
    sizes = rows.sum(axis=1)
    pooled = sizes < site.min_class_count
    if not held_back and 0 < sizes[pooled].sum() < site.min_class_count:
        pooled[np.where(pooled, np.inf, sizes).argmin()] = True
    return SiteCounts(
        held_back=held_back,
        scans=sizes.sum(),
        table=CountTable(rows=np.where(pooled[:, None], 0, rows)),
        rest=Aggregate(count=sizes[pooled].sum(), values=rows.diagonal()[pooled].sum(keepdims=True)),
    )
