"""Writes a large, valid state folder quickly, for the benchmarks of the log and of the review page."""

import hashlib
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from octfl.audit.entries import Draft, Head, Policy, hashed_line
from octfl.audit.identity import register
from octfl.audit.ledger import Ledger
from octfl.audit.log import LOG_NAME
from octfl.data.records import Scan

SITE = "large"
CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
_ENTRIES_IN_A_ROUND = 0.05  # of the number of scans
_ROUNDS_IN_A_RUN = 20


@dataclass(frozen=True)
class LargeState:
    """What was written. `run` is the latest, which is finished."""

    scans: list[Scan]
    ids: list[str]
    run: str
    head: Head


def made_up_scans(number: int) -> list[Scan]:
    """Scans that have no files, ten to a patient."""
    scans = []
    for i in range(number):
        label, patient = CLASSES[i // 10 % len(CLASSES)], str(i // 10)
        pixels = hashlib.sha256(str(i).encode()).hexdigest()
        scans.append(Scan(f"{label}/{label}-{patient}-{i % 10}.png", 1, pixels, patient=patient, label=label))
    return scans


def _activity(ledger: Ledger, ids: Sequence[str], classes: Sequence[str], rng: random.Random) -> Iterator[Draft]:
    """A run's findings and people's decisions, without end. Each draft fits the ledger as it then stands."""
    for step in count():
        scan, number = rng.choice(ids), 1 + int(step / (len(ids) * _ENTRIES_IN_A_ROUND))
        source, standing, luck = ledger.sources[scan], ledger.findings.get(scan), rng.random()
        old, given = ledger.label(scan), ledger.given(scan)
        if standing and luck < 0.03 and scan not in ledger.decisions:
            action, new = ("accept", standing.label) if luck < 0.024 else ("keep", source.label)
            yield Draft(action, "benchmark", "person", ledger.run, None, scan, source.image, old, new, "A made-up view")
            continue
        if standing:
            action, new = "withdraw", given
        else:
            applied = luck > 0.3 and ledger.policy == "apply" and not ledger.decided(scan)
            action = "edit" if applied else "suspect" if luck < 0.15 else "propose"
            new = rng.choice([name for name in classes if name != given])
        scores = {"confidence": round(rng.uniform(0.5, 1), 6), "loss": round(rng.expovariate(1), 6)}
        reason, model = "Its features are closer to those of another class.", f"{number:064x}"
        yield Draft(
            action, "concord", "method", ledger.run, number, scan, source.image, old, new, reason, scores, model
        )


def write_state(
    state: Path, scans: int | Sequence[Scan], entries: int, *, policy: Policy = "apply", seed: int = 0
) -> LargeState:
    """Write the index and a log of exactly `entries` entries: imports, then runs with findings and decisions.

    Args:
        state: A new folder.
        scans: How many scans to make up, or the scans themselves.
        entries: At least three more than there are scans.
    """
    listed = made_up_scans(scans) if isinstance(scans, int) else list(scans)
    if entries < len(listed) + 3 or (state / LOG_NAME).exists():
        raise ValueError("Give a new folder, and at least three more entries than scans.")
    ids, rng, head, ledger = register(state, SITE, listed), random.Random(seed), Head(), Ledger(None)
    classes = sorted({scan.label for scan in listed if scan.label})
    runs = max(1, round((entries - len(ids)) / max(3, len(ids) * _ENTRIES_IN_A_ROUND * _ROUNDS_IN_A_RUN)))

    with (state / LOG_NAME).open("wb") as file:

        def write(draft: Draft) -> None:
            nonlocal head
            line, head = hashed_line(draft, SITE, head)
            file.write(line)
            ledger.apply(vars(draft))

        for scan_id, scan in zip(ids, listed, strict=True):
            write(Draft("import", scan=scan_id, image=scan.pixel_hash, new=scan.label))
        for number in range(1, runs + 1):
            end = head.length + (entries - head.length) // (runs - number + 1)
            ledger = Ledger(f"run-{number}", imported=ledger.imported, decisions=ledger.decisions)
            detail: dict[str, Any] = {"policy": policy, "classes": classes, "settings": {}, "loss_terms": []}
            opening = Draft("open", "concord", "method", ledger.run, detail=detail)
            write(opening)
            activity, last_round = _activity(ledger, ids, classes, rng), 0
            while head.length < end - 2:
                draft = next(activity)
                if (draft.round or 0) > last_round:
                    last_round += 1
                    write(replace(opening, action="begin", round=last_round, detail={"labels": ledger.labels_hash()}))
                if head.length < end - 2:
                    write(draft if draft.round is None else replace(draft, round=last_round))
            detail = {"labels": ledger.labels_hash()}
            write(replace(opening, action="begin", round=last_round + 1, detail=detail))
            write(replace(opening, action="close", round=last_round + 1, detail=detail | ledger.tally()))
    anchor = {"format": 1, "round": last_round + 1, "site": SITE, **head._asdict(), "round_start": head.length - 1}
    (state / "audit-heads.jsonl").write_text(json.dumps(anchor | {"labels": detail["labels"]}) + "\n")
    return LargeState(listed, ids, f"run-{runs}", head)
