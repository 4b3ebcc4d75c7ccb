"""Which of a site's patients are held back: those of its own test set, or else a share that is drawn once."""

from collections.abc import Sequence

import numpy as np

from octfl.audit.held_back import (
    HELD_BACK,
    LOCK_FILE,
    Fingerprints,
    Sides,
    first_openings,
    locked_sides,
    run_sides,
    write_sides,
)
from octfl.audit.store import DataChanged
from octfl.common.seeds import stream
from octfl.common.text import counted
from octfl.data.records import Scan
from octfl.data.splits import own_test_set
from octfl.federation.client.joining import fewest_scans
from octfl.federation.client.patients import patients_in
from octfl.federation.config import SiteConfig
from octfl.federation.settings import RunSettings


def holds_back(config: SiteConfig, scans: Sequence[Scan], settings: RunSettings) -> bool:
    """Tell whether a run with these settings is to have a test set at the site."""
    return bool(settings.holdback or own_test_set(scans).any() or locked_sides(config.state).held_back)


def tuning_patients(groups: np.ndarray, held_back: np.ndarray, settings: RunSettings, site: str) -> np.ndarray:
    """Mark the scans of the training patients that are set aside to choose the threshold for referral on."""
    training = stream(settings.seed, site, "tuning").permutation(np.unique(groups[~held_back]))
    return np.isin(groups, training[: round(settings.tuning_share * len(training))])


class HeldBack:
    """The held-back scans of one run. Nothing is stored until `lock` is called.

    Attributes:
        mask: Shape (N,). True for the scans that are held back.
        warnings: Where that is not what the data's split or the job asks for.
    """

    def __init__(
        self, site: str, config: SiteConfig, run: str, scans: list[Scan], ids: list[str], settings: RunSettings
    ) -> None:
        self._site = site
        self._config = config
        self._run = run
        self._scans = scans
        self._ids = ids
        self._settings = settings
        self._fingerprints = Fingerprints(config.state, scans)
        self._locked = locked_sides(config.state)
        self._own = own_test_set(scans)
        private = settings.privacy_budget is not None
        if private:  # no patient's side may depend on whether another is there
            self._own = np.array([scan.subset in ("test", "val") for scan in scans])
        self._share = 0 if private or self._own.any() else settings.holdback or self._locked.share
        self._opening = first_openings(config.state).get(run)
        self.mask = self._as_begun() if self._opening else self._chosen()
        self.warnings = [] if self._opening else self._surprises()

    def _as_begun(self) -> np.ndarray:
        """Hold back what the run held back when it first opened."""
        begun = run_sides(self._config.state, self._run)
        assert begun is not None
        assert self._opening is not None
        mask = np.array([scan in begun.scans for scan in self._ids])
        if HELD_BACK in self._opening["detail"] and (self._own & ~mask).any():
            raise DataChanged("The site's own test set has changed since the run began. Start a new run.")
        return mask

    def _chosen(self) -> np.ndarray:
        """Keep each known patient's side, and draw as many of the new ones as bring the share up to `holdback`."""
        fingerprints = self._fingerprints
        groups = fingerprints.groups
        held_back = fingerprints.whole_patients(self._own) | fingerprints.among(self._locked.held_back)
        new = np.unique(groups[~held_back & ~fingerprints.among(self._locked.training)])
        lacking = round(self._share * patients_in(groups)) - patients_in(groups[held_back])
        order = stream(self._settings.seed, self._site, "holdback").permutation(len(new))
        return held_back | np.isin(groups, new[order[: max(lacking, 0)]])

    def _surprises(self) -> list[str]:
        warnings = []
        unlock = f"To choose afresh, delete {self._config.state / LOCK_FILE}."
        meant_to_train = sum(scan.subset == "train" for scan, held in zip(self._scans, self.mask, strict=True) if held)
        if meant_to_train and self._own.any():
            warnings.append(
                f"The run also holds back {counted(meant_to_train, 'scan')} of the subset 'train', whose patients are "
                f"in the test set or have been. {unlock}"
            )
        if self._share and self._locked.share not in (0, self._share):
            warnings.append(
                f"The test set was locked with 'holdback' at {self._locked.share:g}, so {self._share:g} bears only on "
                f"new patients. {unlock}"
            )
        return warnings

    def lock(self) -> None:
        """Store the run's record, and lock its patients' sides, unless it leaves too few scans to train on."""
        state = self._config.state
        locked = self._locked
        sides = self._fingerprints.sides(self.mask, self._ids, self._share)
        if not self._opening and (~self.mask).sum() >= fewest_scans(self._config.min_class_count):
            training = locked.training | sides.training if self._share else locked.training
            locked = Sides(locked.held_back | sides.held_back, training, self._share or locked.share)
        if locked.held_back or locked.training:
            write_sides(state, None, locked)
        if not self._opening:
            write_sides(state, self._run, sides)
