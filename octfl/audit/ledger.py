"""The labels in force, as a pure function of the log."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from octfl.audit.entries import ACCOUNT_ACTIONS, DECISIONS, FINDINGS, PATIENT_WITHDRAWN, Entry, Policy, sha256
from octfl.audit.log import skim_action
from octfl.common.errors import InputError
from octfl.common.text import fold, some
from octfl.data.class_map import ClassMap

_RUN_ACTIONS = {*FINDINGS, "withdraw", "revert", "targets", "open", "close"}
_ACTIONS_WITHOUT_EFFECT = {"begin", "recover", "grade", "refer", "retract", *ACCOUNT_ACTIONS, PATIENT_WITHDRAWN}


class Source(NamedTuple):
    """A scan as imported: its pixel hash and its source label."""

    image: str
    label: str | None


class LabelAction(NamedTuple):
    """A method's standing finding or a person's standing decision: the action and the label that it names."""

    action: str
    label: str | None


@dataclass
class Ledger:
    """The state of one run's labels after the entries applied so far."""

    run: str | None
    policy: Policy = "apply"
    imported: dict[str, Source] = field(default_factory=dict)
    """The scans that the site holds now."""
    images: dict[str, str] = field(default_factory=dict)
    """The last pixel hash of every scan ever imported, since a removed scan can come back."""
    at_opening: dict[str, Source] | None = None
    """The scans that the site held when the run opened. None until then."""
    decisions: dict[str, LabelAction] = field(default_factory=dict)
    findings: dict[str, LabelAction] = field(default_factory=dict)
    targets: str | None = None
    """The hash of the run's file of soft targets."""
    classes: dict[str, str] = field(default_factory=dict)
    """The run's classes, by their folded names."""
    class_map: ClassMap = field(default_factory=ClassMap, compare=False)
    """Which of those classes each label stands for. Source labels stay in the site's own words."""
    closed: bool = False
    keep_is_fixed: bool = False
    """Whether `keep` means the label that it names. In runs opened without this, it means the run's source label."""
    reverted: set[str] = field(default_factory=set)
    """The scans whose edit a person has reverted. For the rest of the run, the method can only propose for them."""
    _source_lines: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The lines that `labels_hash` covers before any change, in order. Copies share it."""

    @property
    def sources(self) -> dict[str, Source]:
        """The run's scans. Imports after its opening belong to later runs."""
        return self.imported if self.at_opening is None else self.at_opening

    def copy(self) -> "Ledger":
        """Return a view of the run that later entries do not change."""
        return replace(self, decisions=dict(self.decisions), findings=dict(self.findings), reverted=set(self.reverted))

    def apply(self, entry: Entry) -> None:
        """Take in the next entry."""
        action = entry["action"]
        scan = entry["scan"]
        if action == "import":
            if entry["detail"].get("pixels_changed"):  # a decision was about the old picture
                self.decisions.pop(scan, None)
            self.imported[scan] = Source(entry["image"], entry["new"])
            self.images[scan] = entry["image"]
        elif action == "remove":
            self.imported.pop(scan, None)
        elif action in DECISIONS:
            self.decisions[scan] = LabelAction(action, entry["new"])
        elif action == "undo":
            self.decisions.pop(scan, None)
        elif action == "restore":
            self.decisions[scan] = LabelAction(entry["detail"]["action"], entry["new"])
        elif action not in _RUN_ACTIONS and action not in _ACTIONS_WITHOUT_EFFECT:
            raise InputError(f"Entry {entry['seq']} of the log is a '{action}', which is unknown here. Upgrade octfl.")
        if self.run is not None and entry["run"] == self.run:
            self._apply_to_run(entry)

    def _apply_to_run(self, entry: Entry) -> None:
        action = entry["action"]
        if action == "open":
            self.policy = entry["detail"]["policy"]
            self.keep_is_fixed = bool(entry["detail"].get("keep_is_fixed"))
            self.at_opening = dict(self.sources)
            self.closed = False
            self.classes = {fold(name): name for name in entry["detail"]["classes"]}
            self.class_map = ClassMap(entry["detail"].get("class_map"))
        elif action == "close":
            self.closed = True
        elif action in FINDINGS:
            self.findings[entry["scan"]] = LabelAction(action, entry["new"])
        elif action == "withdraw":
            self.findings.pop(entry["scan"], None)
        elif action == "revert":
            self.reverted.add(entry["scan"])
        elif action == "targets":
            self.targets = entry["detail"]["sha256"]

    def still_held(self, scan: str) -> bool:
        """Tell whether the site still holds the picture that the run saw."""
        if scan not in self.imported or scan not in self.sources:
            return False
        return self.imported[scan].image == self.sources[scan].image

    def decided(self, scan: str) -> bool:
        """Tell whether a person's decision fixes the label. Under `never`, accepting a method's edit does not."""
        standing = self.decisions.get(scan)
        return standing is not None and not (standing.action == "accept" and self.policy == "never")

    def overruled(self, scan: str) -> bool:
        """Tell whether a decision or a reversion keeps the method from changing the label."""
        return scan in self.reverted or self.decided(scan)

    def given(self, scan: str) -> str | None:
        """Return the label before the method: a person's, or else the source's.

        A person's class is taken in this run's spelling, or in the source's if `class_map` makes the two the same. If
        the run lacks that class, the scan has no label in it.
        """
        if not self.decided(scan):
            return self.sources[scan].label
        decision = self.decisions[scan]
        if decision.action == "keep" and not self.keep_is_fixed:
            return self.sources[scan].label
        return self._in_run(decision.label, self.sources[scan].label) if decision.label else None

    def _in_run(self, label: str, source: str | None) -> str | None:
        classes = [fold(name) for name in self.class_map.classes_of(label)]
        if not classes or not self.classes.keys() >= set(classes):
            return None
        if source and self.class_map.names(source) and classes == list(map(fold, self.class_map.classes_of(source))):
            return source
        return label if self.class_map.names(label) else self.classes[fold(label)]

    def origin(self, scan: str) -> Literal["original", "method", "reviewer"]:
        """Say who set the label in force."""
        if self.decided(scan):
            return "reviewer"
        edited = self.policy == "apply" and scan in self.findings and self.findings[scan].action == "edit"
        return "method" if edited and scan not in self.reverted else "original"

    def label(self, scan: str) -> str | None:
        """Return the label in force. None means unlabelled, withheld or excluded."""
        return self.findings[scan].label if self.origin(scan) == "method" else self.given(scan)

    def changes(self) -> dict[str, str | None]:
        """Return the labels in force that differ from the source's."""
        sources = self.sources
        labels = {scan: self.label(scan) for scan in self.findings.keys() | self.decisions.keys() if scan in sources}
        return {scan: label for scan, label in labels.items() if label != sources[scan].label}

    def tally(self) -> dict[str, int]:
        """Count the labels that differ from the source, and the proposals and suspects that await a person.

        Under `never` nobody can accept a proposal, so it counts as a suspect: doubted, and left as it is. An unlabelled
        scan has no label to suspect.
        """
        undecided = {scan: found.action for scan, found in self.findings.items() if scan not in self.decisions}
        if self.policy == "never":
            undecided = dict.fromkeys(undecided, "suspect")
        waiting = Counter(kind for scan, kind in undecided.items() if kind != "suspect" or self.sources[scan].label)
        return {"edits": len(self.changes()), "proposals": waiting["propose"], "suspects": waiting["suspect"]}

    def labels_hash(self) -> str:
        """Compute the SHA-256 of one line per scan, `ID IMAGE LABEL`, in order of id."""

        def line(scan: str, label: str | None) -> str:
            return f"{scan} {self.sources[scan].image} {label or ''}\n"

        lines = {} if self.at_opening is None else self._source_lines  # the sources are fixed only once the run opens
        if not lines:
            lines.update({scan: line(scan, self.sources[scan].label) for scan in sorted(self.sources)})
        changed = {scan: line(scan, label) for scan, label in self.changes().items()}
        return sha256("".join((lines | changed).values()).encode())


def replay(entries: Iterable[Entry], run: str | None) -> Ledger:
    """Apply `entries` to a new ledger."""
    ledger = Ledger(run)
    for entry in entries:
        ledger.apply(entry)
    return ledger


def opened_runs(state: Path) -> list[tuple[int, str]]:
    """List the number and run of each opening entry. It only skims the log, so verify that afterwards."""
    return [(entry["seq"], str(entry["run"])) for entry in skim_action(state, "open")]


def find_run(state: Path, run: str | None) -> str | None:
    """Check that the log knows `run`, and return it. Without one, return the run opened last, if any.

    A run that only read the labels, as an inventory does, counts as the last only if there is no other.
    """
    openings = list(skim_action(state, "open"))
    runs = [str(entry["run"]) for entry in openings]
    if run is None:
        working = [str(entry["run"]) for entry in openings if not entry["detail"].get("only_reads")]
        return (working or runs)[-1] if runs else None
    if run not in runs:
        known = some(list(dict.fromkeys(reversed(runs)))) or "none"
        raise InputError(f"The log in {state} has no run '{run}'. Its runs, latest first, are: {known}.")
    return run
