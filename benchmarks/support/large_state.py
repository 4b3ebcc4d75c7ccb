"""Writes a large, valid state folder quickly, for the benchmarks of the log and of the review page."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from octfl.audit.entries import Draft, Head, hashed_line
from octfl.audit.identity import register
from octfl.audit.ledger import Ledger
from octfl.audit.log import LOG_NAME
from octfl.data.records import Scan

SITE = "large"
CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
_ENTRIES_IN_A_ROUND = 0.05  # of the number of scans
_ROUNDS_IN_A_RUN = 20


def made_up_scans(number: int) -> list[Scan]:
    """Scans that have no files, ten to a patient."""
    scans = []
    for i in range(number):
        label = CLASSES[i // 10 % len(CLASSES)]
        patient = str(i // 10)
        pixels = hashlib.sha256(str(i).encode()).hexdigest()
        scans.append(Scan(f"{label}/{label}-{patient}-{i % 10}.png", 1, pixels, patient=patient, label=label))
    return scans


def _finding(ledger: Ledger, scan: str, classes: Sequence[str], rng: random.Random) -> tuple[str, str | None]:
    """A method's action on a scan, and the label that it names."""
    given = ledger.given(scan)
    if scan in ledger.findings:
        return "withdraw", given
    other = rng.choice([name for name in classes if name != given])
    luck = rng.random()
    if luck > 0.3 and not ledger.decided(scan):
        return "edit", other
    return "suspect" if luck < 0.15 else "propose", other


def _activity(ledger: Ledger, ids: Sequence[str], classes: Sequence[str], rng: random.Random) -> Iterator[Draft]:
    """A run's findings and people's decisions, without end. Each draft fits the ledger as it then stands."""
    for step in count():
        scan = rng.choice(ids)
        source = ledger.sources[scan]
        standing = ledger.findings.get(scan)
        about: dict[str, Any] = {"run": ledger.run, "scan": scan, "image": source.image, "old": ledger.label(scan)}
        if standing and scan not in ledger.decisions and rng.random() < 0.03:
            if rng.random() < 0.8:
                yield Draft("accept", "benchmark", "person", new=standing.label, reason="A made-up view", **about)
            else:
                yield Draft("keep", "benchmark", "person", new=source.label, reason="A made-up view", **about)
            continue
        action, new = _finding(ledger, scan, classes, rng)
        number = 1 + int(step / (len(ids) * _ENTRIES_IN_A_ROUND))
        yield Draft(
            action,
            "concord",
            "method",
            round=number,
            new=new,
            reason="Its features are closer to those of another class.",
            scores={"confidence": round(rng.uniform(0.5, 1), 6), "loss": round(rng.expovariate(1), 6)},
            model=f"{number:064x}",
            **about,
        )


class _LogWriter:
    """Appends entries without syncing them, and keeps the ledger that they make."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.head = Head()
        self.ledger = Ledger(None)

    def write(self, draft: Draft) -> None:
        line, self.head = hashed_line(draft, SITE, self.head)
        self._file.write(line)
        self.ledger.apply(vars(draft))

    def write_run(self, run: str, ids: Sequence[str], end: int, rng: random.Random) -> int:
        """Write a run whose last entry has the number `end`, and return its closing round."""
        self.ledger = Ledger(run, imported=self.ledger.imported, decisions=self.ledger.decisions)
        detail = {"policy": "apply", "classes": list(CLASSES), "settings": {}, "loss_terms": []}
        opening = Draft("open", "concord", "method", run, detail=detail)
        self.write(opening)
        activity = _activity(self.ledger, ids, CLASSES, rng)
        current = 0
        while self.head.length < end - 2:
            draft = next(activity)
            if (draft.round or 0) > current:
                current += 1
                labels = {"labels": self.ledger.labels_hash()}
                self.write(replace(opening, action="begin", round=current, detail=labels))
            if self.head.length < end - 2:
                self.write(draft if draft.round is None else replace(draft, round=current))
        closing = current + 1
        labels = {"labels": self.ledger.labels_hash()}
        self.write(replace(opening, action="begin", round=closing, detail=labels))
        self.write(replace(opening, action="close", round=closing, detail=labels | self.ledger.tally()))
        return closing


def write_state(state: Path, scans: list[Scan], entries: int) -> str:
    """Write a new state folder whose log has `entries` entries, with its `audit-heads.jsonl`. Return the last run."""
    ids = register(state, SITE, scans)
    rng = random.Random(0)
    runs = max(1, round((entries - len(ids)) / (len(ids) * _ENTRIES_IN_A_ROUND * _ROUNDS_IN_A_RUN)))
    with (state / LOG_NAME).open("wb") as file:
        log = _LogWriter(file)
        for scan_id, scan in zip(ids, scans, strict=True):
            log.write(Draft("import", scan=scan_id, image=scan.pixel_hash, new=scan.label))
        for number in range(1, runs + 1):
            length = (entries - log.head.length) // (runs - number + 1)
            closing_round = log.write_run(f"run-{number}", ids, log.head.length + length, rng)
    head = {
        "format": 1,
        "round": closing_round,
        "site": SITE,
        "length": log.head.length,
        "hash": log.head.hash,
        "round_start": log.head.length - 1,
        "labels": log.ledger.labels_hash(),
    }
    (state / "audit-heads.jsonl").write_text(json.dumps(head) + "\n")
    return f"run-{runs}"
