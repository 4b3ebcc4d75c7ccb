"""A site's labels during one run. Every change is in the log, on disk, before it can be read here."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from octfl.audit.canonical import huge_as_text
from octfl.audit.doubts import DOUBT_RANK, case_ranks, queued, write_doubts
from octfl.audit.entries import PATIENT_WITHDRAWN, Draft, Entry, Head, Policy
from octfl.audit.held_back import HELD_BACK
from octfl.audit.identity import case_ids, patients_changed, register
from octfl.audit.imports import import_drafts, import_warnings
from octfl.audit.ledger import LabelAction, Ledger, Source, opened_runs, replay
from octfl.audit.log import AuditLog, BrokenLog, LogReader
from octfl.audit.proposal import NO_LABEL, Proposal, soft_targets_match_labels
from octfl.audit.targets import read_targets, write_targets
from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.common.text import fold
from octfl.data.cases import case_numbers
from octfl.data.class_map import ClassMap
from octfl.data.records import Scan

_START_ANEW = "Start a new run. If octfl was upgraded meanwhile, 'octfl data check' says how it now reads the folder."


class DataChanged(RunError):
    """The scans or source labels differ from those that the run began with, so it cannot resume."""


def _class_numbers(allowed: np.ndarray) -> np.ndarray:
    """Give the class of each row that allows exactly one, and elsewhere `NO_LABEL`."""
    return np.where(allowed.sum(axis=1) == 1, allowed.argmax(axis=1), NO_LABEL)


class LabelStore:
    """The labels of the scans that a run may use, as class numbers in path order.

    Attributes:
        given: Shape (N,). Source labels with people's decisions on top.
        current: Shape (N,). The labels in force: `given`, with the method's edits where the policy applies them.
        allowed: Shape (N, C). The classes that the given label allows: one, none, or for a coarse label several.
        allowed_now: Shape (N, C). The same for the labels in force.
        coarse: Shape (N,). True where the given label is coarse. Its number in `given` is `NO_LABEL`.
        decided: Shape (N,). True where a person's decision fixes the label, so that no proposal can change it.
        excluded: Shape (N,). True where a person or the source calls the scan ungradable, or the run lacks its class.
            A method must not use such a scan at all, not even as an unlabelled one.
        cases: Shape (N,). Equal for the slices that got their source label together.
        held_back: The `given` labels of the scans that are kept for evaluation, which are not among the N.
        held_back_allowed: The `allowed` classes of those scans.
        held_back_cases: The `cases` of those scans.
        hash: The hash of the labels in force.
        round_start: The log's position at the `begin` entry of the present round.
    """

    given: np.ndarray
    current: np.ndarray
    allowed: np.ndarray
    allowed_now: np.ndarray
    coarse: np.ndarray
    decided: np.ndarray
    excluded: np.ndarray
    cases: np.ndarray
    held_back: np.ndarray
    held_back_allowed: np.ndarray
    held_back_cases: np.ndarray
    hash: str

    def __init__(
        self,
        state: Path,
        site: str,
        *,
        run: str,
        method: str,
        policy: Policy,
        classes: Sequence[str],
        class_map: ClassMap | None = None,
    ) -> None:
        self._state = state
        self._site = site
        self._run = run
        self._method = method
        self._policy = policy
        self._classes = list(classes)
        self._class_map = class_map or ClassMap()
        self._logged = Ledger(run)  # follows the whole log
        self._view = Ledger(run)  # the log up to the round's start, and then only the method's own entries
        self._log = AuditLog(state, site, self._on_entry)
        self._lost_consent = False
        self._round = 0
        self._proposed = False
        self.warnings: list[str] = []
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

    def _on_entry(self, entry: Entry) -> None:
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

    def _was_opened(self) -> bool:
        return any(run == self._run for _, run in opened_runs(self._state))

    def open(self, scans: Sequence[Scan], held_back: np.ndarray, about: Mapping[str, Any]) -> None:
        """Log what has changed in the source labels, and open or reopen the run.

        Args:
            scans: All of the site's scans.
            held_back: True for the scans kept for evaluation, which the method never sees.
            about: Goes into the opening entry.
        """
        if np.any(held_back) and patients_changed(self._state, scans) and self._was_opened():
            raise DataChanged(
                f"The scans' patients have changed, and so have those that the run holds back. {_START_ANEW}"
            )
        ids = register(self._state, self._site, scans)
        sources = {i: Source(scan.pixel_hash, scan.label) for i, scan in zip(ids, scans, strict=True)}
        self._training_ids = [scan for scan, held in zip(ids, held_back, strict=True) if not held]
        self._row_of = {scan: row for row, scan in enumerate(ids)}
        self._is_held_back = np.asarray(held_back, dtype=bool)
        self._source_classes = self._allowed_by([scan.label for scan in scans])
        self._was_graded = np.array([scan.label is not None or scan.ungradable for scan in scans])[~self._is_held_back]
        cases = case_numbers(scans)
        self.cases = cases[~self._is_held_back]
        self.held_back_cases = cases[self._is_held_back]
        self._case_of = {scan: case for case, slices in case_ids(scans, ids).items() for scan in slices}

        def compose() -> Iterator[Draft]:
            if self._logged.at_opening is None:
                yield from import_drafts(self._logged, sources)
                for warning in import_warnings(self._logged, sources):
                    log.warning("%s: %s", self._site, warning)
                    self.warnings.append(warning)
            elif self._logged.at_opening != sources:
                raise DataChanged(f"The scans or source labels have changed since the run began. {_START_ANEW}")
            detail = {**huge_as_text(dict(about)), "policy": self._policy, "classes": self._classes}
            detail[HELD_BACK] = int(self._is_held_back.sum())
            if self._class_map.setting:
                detail["class_map"] = self._class_map.setting
            yield Draft("open", self._method, "method", self._run, detail=detail | {"keep_is_fixed": True})

        self._log.append(compose)

    def begin_round(self, number: int, began: Head | None) -> None:
        """Take in people's decisions so far, and log the hash of the labels that the round starts from.

        A repeated round logs nothing, and reads the log only to where it `began` before.
        """
        self._round = number
        self._proposed = False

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
        view.policy = self._policy
        self._view = view
        self._refresh()

    def _allowed_by(self, labels: Sequence[str | None]) -> np.ndarray:
        """Mark the classes that each label allows, (N, C). A label with a class that the run lacks allows none."""
        column_of = {fold(name): column for column, name in enumerate(self._classes)}
        row_of = {label: row for row, label in enumerate(set(labels))}
        table = np.zeros((len(row_of), len(self._classes)), dtype=bool)
        for label, row in row_of.items():
            classes = [fold(name) for name in self._class_map.classes_of(label)] if label else []
            if column_of.keys() >= set(classes):
                table[row, [column_of[name] for name in classes]] = True
        return table[[row_of[label] for label in labels]]

    def _class_name(self, number: int) -> str | None:
        return None if number == NO_LABEL else self._classes[number]

    def _source_classes_with(self, changes: Mapping[str, str | None]) -> np.ndarray:
        allowed = self._source_classes.copy()
        allowed[[self._row_of[scan] for scan in changes]] = self._allowed_by(list(changes.values()))
        return allowed

    def _mask(self, scans: Iterable[str]) -> np.ndarray:
        mask = np.zeros(len(self._row_of), dtype=bool)
        mask[[self._row_of[scan] for scan in scans]] = True
        return mask[~self._is_held_back]

    def _refresh(self) -> None:
        """Derive the public arrays and the hash from the round's view of the log."""
        view = self._view
        training = ~self._is_held_back
        decided = [scan for scan in view.decisions if scan in self._row_of and view.decided(scan)]
        allowed = self._source_classes_with({scan: view.given(scan) for scan in decided})
        self.allowed = allowed[training]
        self.held_back_allowed = allowed[self._is_held_back]
        self.allowed_now = self._source_classes_with(view.changes())[training]
        self.coarse = self.allowed.sum(axis=1) > 1
        self.given = _class_numbers(self.allowed)
        self.held_back = _class_numbers(self.held_back_allowed)
        self.current = _class_numbers(self.allowed_now)
        self.decided = self._mask(decided)
        ungradable = self._mask(scan for scan in decided if view.decisions[scan].action == "exclude")
        of_another_class = self._was_graded & ~(self._source_classes[training] | self.allowed).any(axis=1)
        self.excluded = ungradable | of_another_class
        self.hash = view.labels_hash()

    def targets(self) -> np.ndarray:
        """Return the targets, (N, C): the method's soft ones where they are in force, and else one-hot labels.

        A coarse label has equal shares of its classes.
        """
        return self.targets_and_softness()[0]

    def targets_and_softness(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `targets`, and a mask, (N,), of the scans whose soft target is in force."""
        one_hot = (self.allowed_now / self.allowed_now.sum(axis=1, keepdims=True).clip(1)).astype(np.float32)
        if self._view.targets is None or not self.applies_edits:
            return one_hot, np.zeros(len(one_hot), dtype=bool)
        soft = read_targets(self._state, self._view.targets)
        overruled = self.decided | self._mask(self._view.reverted)
        within_coarse = self.coarse & self.allowed_now[np.arange(len(soft)), soft.argmax(axis=1)] & soft.any(axis=1)
        in_force = ~overruled & (soft_targets_match_labels(soft, self.current, self.cases) | within_coarse)
        return np.where(in_force[:, None], soft, one_hot), in_force

    def _store_targets(self, proposal: Proposal) -> str | None:
        if proposal.targets is None or not proposal.binding or not self.applies_edits:
            return None
        return write_targets(self._state, self._training_ids, proposal.targets)

    def _store_doubts(self, proposal: Proposal) -> Proposal:
        """Store the proposal's doubts as the run's list, and return it with the top of that list among its suspects."""
        if proposal.doubts is None:
            return proposal
        likely = proposal.doubts.likely
        doubt = np.where(self.allowed.any(axis=1), proposal.doubts.doubt, np.nan)
        ranks = case_ranks(doubt, self.cases)
        listed = np.flatnonzero(~np.isnan(ranks))
        rows = listed[np.argsort(ranks[listed], kind="stable")]
        scans = [self._training_ids[row] for row in rows]
        write_doubts(self._state, self._run, scans, self.given[rows], likely[rows], doubt[rows])
        other_suspects = NO_LABEL if proposal.suspects is None else proposal.suspects
        return replace(
            proposal,
            suspects=np.where(queued(ranks, self.decided), likely, other_suspects),
            scores={**proposal.scores, "doubt": doubt, DOUBT_RANK: ranks},
        )

    def _findings(self, proposal: Proposal) -> dict[str, LabelAction]:
        """Work out, by scan, what the site's policy and people's decisions make of a proposal."""
        findings = {}
        if proposal.suspects is not None:
            for row in np.flatnonzero((proposal.suspects != NO_LABEL) & ~self.excluded):
                findings[self._training_ids[row]] = LabelAction("suspect", self._class_name(proposal.suspects[row]))
        for row in np.flatnonzero((proposal.labels != self.given) & ~self.excluded):
            scan = self._training_ids[row]
            applied = proposal.binding and self.applies_edits and not self._view.overruled(scan)
            findings[scan] = LabelAction("edit" if applied else "propose", self._class_name(proposal.labels[row]))
        return findings

    def _finding_drafts(self, findings: Mapping[str, LabelAction], proposal: Proposal) -> Iterator[Draft]:
        """Yield the entries that turn the log's standing findings into `findings`."""
        for row, scan in enumerate(self._training_ids):
            standing = self._logged.findings.get(scan)
            wanted = findings.get(scan)
            if standing == wanted:
                continue
            fields = {"scan": scan, "image": self._logged.sources[scan].image, **proposal.evidence(row)}
            if proposal.drivers is not None and scan in self._case_of:
                fields["detail"] = {"case": self._case_of[scan], "driver": self._training_ids[proposal.drivers[row]]}
            label = self._logged.label(scan)
            if standing and (wanted is None or (standing.action == "edit" and wanted.action != "edit")):
                yield self._draft("withdraw", old=label, new=self._logged.given(scan), **fields)
                label = self._logged.given(scan)
            if wanted:
                yield self._draft(wanted.action, old=label, new=wanted.label, **fields)

    def propose(self, proposal: Proposal) -> None:
        """Log how `proposal` differs from what the log already holds, then put in force what policy allows.

        A method proposes at most once in a round, which lets a repeated round log nothing twice.
        """
        self._check(proposal)
        proposal = self._store_doubts(proposal)
        self._record(proposal, self._findings(proposal), self._store_targets(proposal))

    def offer(self, proposal: Proposal) -> None:
        """Add proposals and suspects to those of earlier rounds, in place of `propose`. No label in force changes."""
        self._check(proposal)
        offered = self._findings(replace(proposal, binding=False))
        self._record(proposal, offered | self._view.findings, self._view.targets)

    def _check(self, proposal: Proposal) -> None:
        if self._proposed:
            raise ValueError("A method may propose labels only once in a round.")
        proposal.check(self.cases, len(self._classes))

    def _record(self, proposal: Proposal, findings: dict[str, LabelAction], targets: str | None) -> None:
        def compose() -> Iterator[Draft]:
            yield from self._finding_drafts(findings, proposal)
            if targets != self._logged.targets:
                yield self._draft("targets", model=proposal.model, detail={"sha256": targets})

        self._log.append(compose)
        self._view.findings = findings
        self._view.targets = targets
        self._proposed = True
        self._refresh()

    def tally(self) -> dict[str, int]:
        """Count the labels that differ from the source, and the proposals and suspects that await a person."""
        return self._view.tally()

    def close(self, model: str | None) -> None:
        """Log the end of the run, with the hashes of its model and of the labels in force."""
        draft = self._draft("close", model=model, detail={"labels": self.hash, **self.tally()})
        self._log.append(lambda: [draft])
