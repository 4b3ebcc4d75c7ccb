"""A site's labels during one run. Every change is in the log, on disk, before it can be read here."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from octfl.audit.canonical import huge_as_text
from octfl.audit.entries import PATIENT_WITHDRAWN, Draft, Entry, Head, Policy
from octfl.audit.identity import case_ids, register, regrouped
from octfl.audit.ledger import LabelAction, Ledger, Source, opened_runs, replay
from octfl.audit.log import AuditLog, BrokenLog, LogReader
from octfl.audit.targets import read_targets, write_targets
from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.common.text import fold
from octfl.data.cases import case_numbers
from octfl.data.records import Scan

NO_LABEL = -1
_ANEW = "Start a new run. If octfl was upgraded meanwhile, 'octfl data check' says how it now reads the folder."


class DataChanged(RunError):
    """The scans or source labels differ from those that the run began with, so it cannot resume."""


@dataclass(frozen=True)
class Proposal:
    """A method's whole present view of a site's labels. It replaces the method's earlier proposal.

    Attributes:
        labels: Shape (N,). The class that each scan should have; `NO_LABEL` withholds its label. Where
            there is nothing to change it is `LabelStore.given`, which also takes back an earlier change.
        reason: Why, in words for a clinician: one reason for all scans, or a sequence of N.
        scores: Each of shape (N,). Logged with every entry, except where NaN or infinite.
        model: The hash of the model that gave the scores.
        suspects: Shape (N,). For a scan that keeps its label but deserves a look, the likelier class;
            elsewhere `NO_LABEL`.
        targets: Shape (N, C). Soft targets, whose top classes must be `labels`. In a case, one slice's is enough.
        binding: False if the method is too unsure for its labels to be applied under any policy.
        drivers: Shape (N,). From a method that judges whole cases: for each scan, the number of the slice that drove
            its case's finding.
    """

    labels: np.ndarray
    reason: str | Sequence[str]
    scores: Mapping[str, np.ndarray] = field(default_factory=dict)
    model: str | None = None
    suspects: np.ndarray | None = None
    targets: np.ndarray | None = None
    binding: bool = True
    drivers: np.ndarray | None = None

    def check(self, scans: int, classes: int, cases: np.ndarray | None = None) -> None:
        """Raise ValueError for a proposal that a method got wrong, whatever the site's policy would make of it."""
        if self.drivers is not None and (
            self.drivers.shape != (scans,) or not np.isin(self.drivers, range(scans)).all()
        ):
            raise ValueError("A proposal's drivers must be a scan's number for each scan.")
        for name, numbers in (("labels", self.labels), ("suspects", self.suspects)):
            if numbers is not None and not (
                numbers.shape == (scans,)
                and numbers.dtype.kind in "iu"
                and ((numbers >= NO_LABEL) & (numbers < classes)).all()
            ):
                raise ValueError(f"A proposal's {name} must be a class number or NO_LABEL for each scan.")
        if not isinstance(self.reason, str) and len(self.reason) != scans:
            raise ValueError("A proposal needs one reason, or one for each scan.")
        if any(np.shape(values) != (scans,) for values in self.scores.values()):
            raise ValueError("Each of a proposal's scores needs a value for each scan.")
        if self.targets is not None:
            if self.targets.shape != (scans, classes) or not np.isfinite(self.targets).all():
                raise ValueError("Soft targets need a finite value for each scan and class.")
            agree = bear_out(self.targets.astype(np.float32), self.labels, np.arange(scans) if cases is None else cases)
            if (~agree & (self.labels != NO_LABEL)).any():
                raise ValueError("A soft target's top class must be the proposed label.")

    def grounds(self, i: int) -> dict[str, Any]:
        """Return the fields of an entry that say why scan `i` is proposed for."""
        scores = {name: float(values[i]) for name, values in self.scores.items()}
        return {
            "reason": self.reason if isinstance(self.reason, str) else str(self.reason[i]),
            "scores": {name: huge_as_text(round(score, 6)) for name, score in scores.items() if math.isfinite(score)},
            "model": self.model,
        }


class LabelStore:
    """The labels of the scans that a run may use, as class numbers in path order.

    Attributes:
        given: Shape (N,). Source labels with people's decisions on top.
        current: Shape (N,). The labels in force: `given`, with the method's edits where the policy applies them.
        decided: Shape (N,). True where a person's decision fixes the label, so that no proposal can change it.
        excluded: Shape (N,). True where that decision is that the scan is ungradable, or the run lacks its class. A
            method must not use such a scan at all, not even as an unlabelled one.
        cases: Shape (N,). Equal for the slices that got their source label together.
    """

    given: np.ndarray
    current: np.ndarray
    decided: np.ndarray
    excluded: np.ndarray
    cases: np.ndarray

    def __init__(
        self, state: Path, site: str, *, run: str, method: str, policy: Policy, classes: Sequence[str]
    ) -> None:
        self._state, self._site, self._run, self._method = state, site, run, method
        self._policy, self._classes = policy, list(classes)
        self._logged = Ledger(run)
        self._log = AuditLog(state, site, self._take)
        self._lost_consent = False
        self.warnings: list[str] = []
        self._round, self._proposed = 0, False
        self.round_start = Head()

    @property
    def head(self) -> Head:
        """The log's position."""
        return self._log.head

    @property
    def applies_edits(self) -> bool:
        """Whether the site's policy puts a method's proposals in force at once."""
        return self._policy == "apply"

    @property
    def awaits_review(self) -> bool:
        """Whether the site's policy has a person look at a method's proposals."""
        return self._policy == "review"

    def _take(self, entry: Entry) -> None:
        self._logged.apply(entry)
        if entry["action"] == PATIENT_WITHDRAWN and self._logged.at_opening:
            self._lost_consent |= not self._logged.at_opening.keys().isdisjoint(entry["detail"]["scans"])

    def require_consent(self) -> None:
        """Raise DataChanged if a patient of this run has withdrawn since it opened."""
        self._log.catch_up()
        if self._lost_consent:
            raise DataChanged("A patient of this run has withdrawn. Start a new run.")

    def _draft(self, action: str, **fields: Any) -> Draft:
        return Draft(action, self._method, "method", self._run, self._round, **fields)

    def _imports(self, sources: Mapping[str, Source]) -> Iterator[Draft]:
        for scan, (image, label) in sources.items():
            earlier = self._logged.imported.get(scan)
            if earlier != (image, label):
                seen = self._logged.images.get(scan, image)
                detail = {} if seen == image else {"pixels_changed": True}
                old = earlier.label if earlier else None
                yield Draft("import", scan=scan, image=image, old=old, new=label, detail=detail)
        for scan, (image, label) in self._logged.imported.items():
            if scan not in sources:
                yield Draft("remove", scan=scan, image=image, old=label)

    def _warn(self, text: str) -> None:
        log.warning("%s: %s", self._site, text)
        self.warnings.append(text)

    def _warn_of_changed_labels(self, sources: Mapping[str, Source]) -> None:
        before = self._logged.imported
        if count := sum(before.get(scan, source).label != source.label for scan, source in sources.items()):
            self._warn(f"{count} source labels have changed since the last run. The log records each.")

    def _warn_of_decisions(self, sources: Mapping[str, Source]) -> None:
        before = self._logged.imported
        pairs = [(before[scan], sources.get(scan)) for scan in self._logged.decisions if scan in before]
        if lost := sum(now is None or now.image != then.image for then, now in pairs):
            self._warn(f"{lost} of people's decisions lost their scan, which is gone or changed.")
        if kept := sum(now is not None and now.image == then.image and now != then for then, now in pairs):
            self._warn(f"{kept} of the changed source labels are outranked by a person's decision.")

    def open(self, scans: Sequence[Scan], held_back: np.ndarray, about: Mapping[str, Any]) -> None:
        """Log what has changed in the source labels, and open or reopen the run.

        Args:
            scans: All of the site's scans.
            held_back: True for the scans kept for evaluation, which the method never sees.
            about: Goes into the opening entry.
        """
        if np.any(held_back) and regrouped(self._state, scans) and self._run in dict(opened_runs(self._state)).values():
            raise DataChanged(f"The scans' patients have changed, and so have those that the run holds back. {_ANEW}")
        ids = register(self._state, self._site, scans)
        sources = {i: Source(scan.pixel_hash, scan.label) for i, scan in zip(ids, scans, strict=True)}
        self._ids = [scan for scan, held in zip(ids, held_back, strict=True) if not held]
        self._rows = {scan: row for row, scan in enumerate(ids)}
        self._held = np.asarray(held_back, dtype=bool)
        self._source_labels = self._numbers([scan.label for scan in scans])
        self._has_label = np.array([scan.label is not None for scan in scans])[~self._held]
        cases = case_numbers(scans)
        self.cases, self.held_back_cases = cases[~self._held], cases[self._held]
        self._case_ids = {scan: case for case, slices in case_ids(scans, ids).items() for scan in slices}

        def compose() -> Iterator[Draft]:
            if self._logged.at_opening is None:
                yield from self._imports(sources)
                self._warn_of_changed_labels(sources)
                self._warn_of_decisions(sources)
            elif self._logged.at_opening != sources:
                raise DataChanged(f"The scans or source labels have changed since the run began. {_ANEW}")
            detail = {**huge_as_text(dict(about)), "policy": self._policy, "classes": self._classes}
            yield Draft("open", self._method, "method", self._run, detail=detail | {"keep_is_fixed": True})

        self._log.append(compose)

    def begin_round(self, number: int, began: Head | None) -> None:
        """Take in people's decisions so far, and log the hash of the labels that the round starts from.

        A repeated round logs nothing, and reads the log only to where it `began` before.
        """
        self._round, self._proposed = number, False

        def compose() -> Iterator[Draft]:
            self._set_view(self._logged.copy())
            yield self._draft("begin", detail={"labels": self.hash})

        if began is None:
            self._log.append(compose)
        else:
            self._log.catch_up()
            reader = LogReader(self._state)
            view = replay(islice(reader.entries(), began.length), self._run)
            if reader.head != began:
                raise BrokenLog(f"{reader.path} was cut short or replaced during the run. Restore it.")
            self._set_view(view)
        self.round_start = began or self.head

    def _set_view(self, view: Ledger) -> None:
        self._view, view.policy = view, self._policy
        self._refresh()

    def _numbers(self, names: Sequence[str | None]) -> np.ndarray:
        folded = {fold(name): i for i, name in enumerate(self._classes)}
        number = {name: folded.get(fold(name), NO_LABEL) if name else NO_LABEL for name in set(names)}
        return np.array([number[name] for name in names], dtype=np.int64)

    def _name(self, number: int) -> str | None:
        return None if number == NO_LABEL else self._classes[number]

    def _with(self, changes: Mapping[str, str | None]) -> np.ndarray:
        labels = self._source_labels.copy()
        labels[[self._rows[scan] for scan in changes]] = self._numbers(list(changes.values()))
        return labels

    def _mask(self, scans: Iterable[str]) -> np.ndarray:
        mask = np.zeros(len(self._rows), dtype=bool)
        mask[[self._rows[scan] for scan in scans]] = True
        return mask[~self._held]

    def _refresh(self) -> None:
        view = self._view
        decided = [scan for scan in view.decisions if scan in self._rows and view.decided(scan)]
        self.decided = self._mask(decided)
        self.excluded = self._mask(scan for scan in decided if view.decisions[scan].action == "exclude")
        given = self._with({scan: view.given(scan) for scan in decided})
        self.given, self.held_back = given[~self._held], given[self._held]
        self.excluded |= self._has_label & (self._source_labels[~self._held] == NO_LABEL) & (self.given == NO_LABEL)
        self.current = self._with(view.changes())[~self._held]
        self.hash = view.labels_hash()

    def targets(self) -> np.ndarray:
        """Return the targets, (N, C): the method's soft ones where they are in force, and else one-hot labels."""
        return self.targets_and_softness()[0]

    def targets_and_softness(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `targets`, and a mask, (N,), of the scans whose soft target is in force."""
        one_hot = (self.current[:, None] == np.arange(len(self._classes))).astype(np.float32)
        if self._view.targets is None or self._policy != "apply":
            return one_hot, np.zeros(len(one_hot), dtype=bool)
        soft = read_targets(self._state, self._view.targets)
        in_force = ~self.decided & ~self._mask(self._view.reverted) & bear_out(soft, self.current, self.cases)
        return np.where(in_force[:, None], soft, one_hot), in_force

    def _store_targets(self, proposal: Proposal) -> str | None:
        if proposal.targets is None or not proposal.binding or self._policy != "apply":
            return None
        return write_targets(self._state, self._ids, proposal.targets)

    def _findings(self, proposal: Proposal) -> dict[str, LabelAction]:
        findings = {}
        if proposal.suspects is not None:
            for i in np.flatnonzero((proposal.suspects != NO_LABEL) & ~self.excluded):
                findings[self._ids[i]] = LabelAction("suspect", self._name(proposal.suspects[i]))
        for i in np.flatnonzero((proposal.labels != self.given) & ~self.excluded):
            applied = proposal.binding and self._policy == "apply" and not self._view.overruled(self._ids[i])
            findings[self._ids[i]] = LabelAction("edit" if applied else "propose", self._name(proposal.labels[i]))
        return findings

    def _changes(self, findings: Mapping[str, LabelAction], proposal: Proposal) -> Iterator[Draft]:
        for i, scan in enumerate(self._ids):
            standing, wanted = self._logged.findings.get(scan), findings.get(scan)
            if standing == wanted:
                continue
            about = {"scan": scan, "image": self._logged.sources[scan].image, **proposal.grounds(i)}
            if proposal.drivers is not None and scan in self._case_ids:
                about["detail"] = {"case": self._case_ids[scan], "driver": self._ids[proposal.drivers[i]]}
            old = self._logged.label(scan)
            if standing and (wanted is None or (standing.action == "edit" and wanted.action != "edit")):
                yield self._draft("withdraw", old=old, new=self._logged.given(scan), **about)
                old = self._logged.given(scan)
            if wanted:
                yield self._draft(wanted.action, old=old, new=wanted.label, **about)

    def propose(self, proposal: Proposal) -> None:
        """Log how `proposal` differs from what the log already holds, then put in force what policy allows.

        A method proposes at most once in a round, which lets a repeated round log nothing twice.
        """
        self._admit(proposal)
        self._record(proposal, self._findings(proposal), self._store_targets(proposal))

    def _offer(self, proposal: Proposal) -> None:
        """Add proposals and suspects to those of earlier rounds, in place of `propose`. No label in force changes."""
        self._admit(proposal)
        offered = self._findings(replace(proposal, binding=False))
        self._record(proposal, offered | self._view.findings, self._view.targets)

    def _admit(self, proposal: Proposal) -> None:
        if self._proposed:
            raise ValueError("A method may propose labels only once in a round.")
        proposal.check(len(self._ids), len(self._classes), self.cases)

    def _record(self, proposal: Proposal, findings: dict[str, LabelAction], targets: str | None) -> None:
        def compose() -> Iterator[Draft]:
            yield from self._changes(findings, proposal)
            if targets != self._logged.targets:
                yield self._draft("targets", model=proposal.model, detail={"sha256": targets})

        self._log.append(compose)
        self._view.findings, self._view.targets, self._proposed = findings, targets, True
        self._refresh()

    def tally(self) -> dict[str, int]:
        """Count the labels that differ from the source, and the proposals and suspects that await a person."""
        return self._view.tally()

    def close(self, model: str | None) -> None:
        """Log the end of the run, with the hashes of its model and of the labels in force."""
        self._log.append(lambda: [self._draft("close", model=model, detail={"labels": self.hash, **self.tally()})])


def top_class(targets: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the class of each row's largest entry, shape (N,), with ties going to `labels`."""
    tied = targets[np.arange(len(labels)), labels] >= targets.max(axis=1)
    return np.where(tied & (labels != NO_LABEL), labels, targets.argmax(axis=1))


def bear_out(targets: np.ndarray, labels: np.ndarray, cases: np.ndarray) -> np.ndarray:
    """Tell for each scan, (N,), whether its label is the top class of its own target, or of any in its case."""
    keys = cases * (targets.shape[1] + 1) + labels
    return np.isin(keys, keys[top_class(targets, labels) == labels])
