"""Time and peak memory of the audit commands on a log of a million entries, and on one a tenth as long."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.support.commands import octfl_cost
from benchmarks.support.large_state import made_up_scans, write_state
from benchmarks.support.results import Case, Row, print_table

SEEDS = ()


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for scans in (10_000, 100_000):
        yield {"scans": scans, "entries": 10 * scans}


def measure(case: Case, data: Path | None, scratch: Path) -> Row:
    """Write a state folder, which stays in the page cache, and run each command on it once."""
    latest_run = write_state(scratch / "state", made_up_scans(case["scans"]), case["entries"])
    log_mib = round((scratch / "state/audit.jsonl").stat().st_size / 2**20)
    commands = {
        "audit verify --heads": "audit verify state --heads state/audit-heads.jsonl",
        "labels export --heads": "labels export state --heads state/audit-heads.jsonl",
        "audit export": "audit export state",
        "audit revert --run": f"audit revert state --run {latest_run} --by benchmark --reason timing",
    }
    return {"log_mib": log_mib, "commands": {name: octfl_cost(command, scratch) for name, command in commands.items()}}


def report(rows: list[Row]) -> None:
    lines = [
        [command, *row["case"].values(), row["log_mib"], cost["seconds"], cost["peak_mib"]]
        for row in rows
        for command, cost in row["commands"].items()
    ]
    print_table(["command", "scans", "entries", "log, MiB", "seconds", "peak, MiB"], lines)
