"""The coordinator's saved state: all that a run needs to go on after its last finished round."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field

from octfl.common.errors import InputError
from octfl.federation.protocol.messages import AuditStatus, FrozenEncoder
from octfl.federation.protocol.records import Record, read_record, write_record
from octfl.federation.protocol.site_counts import SiteCounts
from octfl.federation.settings import OPERATIONAL, RunSettings
from octfl.storage.versions import Version

CHECKPOINT = "checkpoint.safetensors"


class TestScores(Record):
    """The final model's probabilities on the central test set (N, C), and each case's label, patient and slices."""

    model_config = ConfigDict(extra="ignore")  # it is made from `Answers`

    probabilities: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    slices: np.ndarray | None = None


class RoundRecord(Record):
    """The record of one round. Tables count scans by label (rows) and prediction (columns)."""

    round: int
    seconds: float
    missing: dict[str, str]
    audit: dict[str, AuditStatus]
    measures: dict[str, Any] = {}
    test: np.ndarray | None = None
    held_back: dict[str, np.ndarray] = {}
    test_scores: TestScores | None = None
    """The final model's scores, in the closing record alone."""
    site_counts: dict[str, SiteCounts] = Field(default={}, exclude=True)
    """The counts behind each site's own score, in the closing record alone, which no checkpoint stores."""
    left_out: bool = Field(default=False, exclude=True)
    """Whether the method supplied those, with each patient left out of the fit."""


class Checkpoint(Record):
    """A run so far. `history` starts with round 0, the work before training; `state` is the method's."""

    run: str
    method: str
    settings: dict[str, Any]
    samples: dict[str, int] = {}
    without_patient_ids: list[str] = []
    without_labels: list[str] = []
    masked: bool | None = None
    """Whether the run uses secure aggregation; None until that is decided."""
    encoder: FrozenEncoder | None = None
    """The frozen encoder under the layers in `state`, if the backbone is one."""
    history: list[RoundRecord] = []
    state: dict[str, Any] = {}

    @staticmethod
    def begin(folder: Path, run: str, method: str, settings: RunSettings) -> None:
        """Store a run that has done nothing yet."""
        Checkpoint(run=run, method=method, settings=settings.model_dump()).save(folder)

    def save(self, folder: Path) -> None:
        """Store the checkpoint in the run's folder, atomically."""
        write_record(folder / CHECKPOINT, self, Version.CHECKPOINT)

    @staticmethod
    def load(folder: Path) -> "Checkpoint":
        """Read the checkpoint from the run's folder."""
        path = folder / CHECKPOINT
        try:
            return read_record(path, Checkpoint, Version.CHECKPOINT)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{folder} holds no run to resume. Check the name, or start a new run.") from None
        except ValueError:
            raise InputError(f"{path} is damaged. Restore it, or start a new run.") from None

    def continued_with(self, method: str, settings: RunSettings) -> RunSettings:
        """The settings to go on with. Only operational ones may change, and `rounds` may grow."""
        if method != self.method:
            raise InputError(f"The run used the method {self.method}, not {method}. Resume it with that one.")
        stored = type(settings).model_validate(self.settings)
        settings = settings.model_copy(update={"classes": settings.classes or stored.classes, "resume_from": None})
        if self.history and settings.class_map.items() <= stored.class_map.items():  # `evaluate` adds the model's
            settings = settings.model_copy(update={"class_map": stored.class_map})
        free = OPERATIONAL | {"secure_aggregation"}  # opening the run holds that one to `masked`
        if settings.planned_rounds > stored.planned_rounds:
            free |= {"rounds"}
        if not self.history:  # a setting that made it fail may be put right, but the sites' scans must stay the same
            free = type(settings).model_fields.keys() - {"seed", "holdback"}
        kept = stored.model_dump(exclude=free)
        changed = [
            f"{key}={'null' if value is None else value}"
            for key, value in kept.items()
            if value != getattr(settings, key)
        ]
        if changed:
            raise InputError(f"A run keeps its settings when it resumes. Use {', '.join(changed)}, or start a new run.")
        return settings
