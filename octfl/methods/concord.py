"""The label check as a job of its own, and Concord, which then trains on the check's soft targets."""

from typing import Any, ClassVar

import numpy as np

from octfl.audit.store import NO_LABEL, Proposal
from octfl.federation.client.site import Site
from octfl.federation.method import Method, State
from octfl.federation.protocol.records import Empty, Record
from octfl.federation.step import Step
from octfl.methods.fedavg import LOGIT_ADJUSTMENT, averaging_round, train
from octfl.methods.label_check.client import Checked
from octfl.methods.label_check.server import STEPS, require_two_sites, run_check
from octfl.methods.label_check.settings import ConcordSettings, LabelCheckSettings


class Ruling(Record):
    """The check's outcome for one site.

    Attributes:
        start: The start whose posteriors count.
        noisy: The site's verdict is noisy, so its policy decides whether edits apply.
        doubted: The site looks noisy but the check cannot be sure, so edits are only proposed.
        soft: Training follows, so the posteriors are kept as targets.
    """

    start: int
    embedder: str
    noisy: bool
    doubted: bool
    soft: bool


def soft_targets(posterior: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The posteriors, with each scan's label raised to tie with any likelier class, so that it stays on top."""
    targets = posterior.copy()
    targets[np.arange(len(labels)), labels] = posterior.max(axis=1)
    return targets / targets.sum(axis=1, keepdims=True)


@Step
def apply_ruling(site: Site[ConcordSettings], request: Ruling) -> Empty:
    """Turn the posteriors into edits, proposals or suspects."""
    checked: Checked = site.scratch["check"]
    if request.start not in checked.fits:
        return Empty()
    judged, fit = checked.fits[request.start]
    given, scans = site.labels.given, checked.scans[judged]
    posterior = (given[:, None] == np.arange(site.classes)).astype(float)
    posterior[scans] = fit.posterior
    likeliest, confidence = posterior.argmax(axis=1), posterior.max(axis=1)
    differs = (likeliest != given) & (given != NO_LABEL)
    changes = differs & (confidence >= site.settings.min_confidence) & (request.noisy or request.doubted)
    labels, targets = np.where(changes, likeliest, given), None
    if request.soft and request.noisy:
        targets = posterior.copy()
        targets[scans] = soft_targets(fit.posterior, labels[scans])
    site.labels.propose(
        Proposal(
            labels=labels,
            reason="It looks like other patients' scans of another class.",
            scores={"confidence": confidence},
            model=request.embedder,
            suspects=np.where(differs & ~changes, likeliest, NO_LABEL),
            targets=targets,
            binding=request.noisy,
        )
    )
    return Empty()


class LabelCheck(Method[ConcordSettings, State]):
    """The label check as a method: it runs in `start`, and no round follows."""

    settings_type: type[ConcordSettings] = LabelCheckSettings
    state_type = State
    steps: ClassVar[tuple[Step[Any, Any], ...]] = (*STEPS, apply_ruling)
    trains = False

    @classmethod
    def check(cls, settings: ConcordSettings, sites: list[str]) -> None:
        require_two_sites(sites)

    def start(self) -> State:
        weights = self.federation.initial_weights() if self.trains else {}
        result = run_check(self.federation, self.settings)
        rulings = {
            site: Ruling(
                start=result.start,
                embedder=result.embedder,
                noisy=judgement.verdict == "noisy",
                doubted=judgement.verdict == "undetermined" and judgement.evidence.get("table_needed", False),
                soft=self.trains,
            )
            for site, judgement in result.judgements.items()
        }
        applied = self.federation.ask(apply_ruling, rulings)
        for site, judgement in result.judgements.items():
            if judgement.verdict == "noisy" and site not in applied:
                judgement.verdict = "undetermined"
                judgement.reason = "Its labels look noisy, but it missed the step that corrects them. Start a new run."
        return State(weights=weights, judgements=result.judgements)


class Concord(LabelCheck):
    """Concord: the label check, then FedAvg with logit adjustment on its soft targets."""

    settings_type = ConcordSettings
    steps = (*LabelCheck.steps, train)
    trains = True

    @classmethod
    def loss_terms(cls, settings: ConcordSettings) -> list[str]:
        return [LOGIT_ADJUSTMENT]

    def round(self, state: State, t: int) -> None:
        averaging_round(self.federation, state, self.federation.sites, logit_adjust=True)
