"""Whether a site joins a job, by its `epsilon_budget` and what a private run needs of its data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from octfl.audit.log import LOG_NAME, skim
from octfl.data.records import Inventory
from octfl.federation.config import SiteConfig
from octfl.federation.method import Method
from octfl.federation.privacy.accounting import DELTA, epsilon_of
from octfl.federation.privacy.private_gate import PrivateGate
from octfl.federation.protocol.messages import Refusal
from octfl.federation.settings import RunSettings

_ROUNDING = 1e-9


@dataclass
class Spending:
    """The runs in a site's log. A private one counts in full from its opening, even if it never ends.

    Attributes:
        sigmas: The noise of each private run, by the id of its stored replies, which a resumed run keeps.
        plain: The runs that were not private. No ε bounds what they sent.
    """

    sigmas: dict[str, float] = field(default_factory=dict)
    plain: set[str] = field(default_factory=set)

    def epsilon(self, **more: float) -> float:
        """The ε of all private runs together, with `more` sigmas by id, at the δ of a budget."""
        return epsilon_of((self.sigmas | more).values(), DELTA)


def read_spending(state: Path) -> Spending:
    """Read the opening entries. It only skims the log, which a site verifies before any run."""
    spending = Spending()
    for entry in skim(state, "open") if (state / LOG_NAME).exists() else ():
        if entry["action"] != "open":
            continue
        privacy = entry["detail"].get("privacy")
        if privacy:
            spending.sigmas[privacy["id"]] = privacy["sigma"]
        else:
            spending.plain.add(entry["run"])
    return spending


def _require_budget(config: SiteConfig, gate: PrivateGate | None) -> None:
    if config.epsilon_budget is None:
        return
    if gate is None:
        raise Refusal("not private", "The job sets no 'epsilon', and site.yaml has an 'epsilon_budget'.")
    spending = read_spending(config.state)
    total = spending.epsilon(**{gate.id: gate.sigma})
    if total > config.epsilon_budget + _ROUNDING:
        raise Refusal(
            "budget",
            f"The job would take this site from epsilon {spending.epsilon():.3g} to {total:.3g}, at delta {DELTA:g}. "
            f"Its 'epsilon_budget' is {config.epsilon_budget:g}.",
        )


@contextmanager
def within_budget(
    config: SiteConfig, run: str, method: type[Method[Any, Any]], settings: RunSettings
) -> Iterator[PrivateGate | None]:
    """Give a private run's gate, or None. Refuse a run that would exceed the budget, as one without noise does.

    Log the run's opening inside the block, so that two jobs cannot both spend what is left.
    """
    with FileLock(config.state / "budget.lock"):
        gate = PrivateGate(config.state, run, settings, method.steps) if settings.privacy_budget else None
        _require_budget(config, gate)
        if gate and run in read_spending(config.state).plain:
            raise Refusal("private settings", "The run began without 'epsilon', so no ε can bound what it has sent.")
        yield gate


def require_patient_ids(inventory: Inventory) -> None:
    """Refuse a private run if no scan says whose it is. Where only some do not, those sit out."""
    if not any(scan.patient for scan in inventory.scans):
        raise Refusal(
            "patient ids",
            "A private run protects patients, and no scan here has a patient id. Add a 'patient' column to the label "
            "table, or set 'path_pattern'.",
        )
