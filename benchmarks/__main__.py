"""Measure the figures of the manual. Cases that the results already hold are skipped."""

import argparse
import json
import shutil
import signal
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.support.results import append_row, read_rows

REAL_SCANS = (
    "own-scanners",
    "label-check",
    "hard-cases",
    "concord-fast",
    "doubts",
    "drift",
    "cases",
    "private",
    "membership",
    "unlabelled",
    "grading",
    "oct-fedsir",
    "own-problems",
    "right-labels",
    "picture-rule",
    "race",
    "overhead",
    "volumes",
    "training-speed",
    "secure-aggregation",
)
SYNTHETIC = (
    "scale",
    "loading",
    "fetch",
    "label-check-cost",
    "audit-log",
    "review-page",
    "startup",
    "fault-drill",
    "intervals",
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=[*REAL_SCANS, *SYNTHETIC], metavar="NAME", help="one of %(choices)s")
    parser.add_argument("--data", type=Path, help="the folder of the three data sets; see docs/reference/benchmarks.md")
    parser.add_argument("--work", type=Path, default=tempfile.gettempdir(), help="a folder for scratch files")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results", help="holds NAME.jsonl")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default, those of the manual's figures")
    parser.add_argument("--only", nargs="+", default=[], metavar="TEXT", help="only the cases that mention all these")
    return parser


def main(arguments: list[str]) -> None:
    """Run one benchmark.

    Its module has `SEEDS`; `cases(seeds)`, which describes each measurement; `measure(case, data, scratch)`, which
    makes one; and `report(rows)`, which prints the tables. A measurement that fails leaves its scratch folder behind.
    """
    parser = _parser()
    options = parser.parse_args(arguments)
    benchmark = import_module(f"benchmarks.{options.name.replace('-', '_')}")
    if options.seeds and not benchmark.SEEDS:
        parser.error(f"The benchmark {options.name} has no seeds. Leave out --seeds.")
    results = options.results / f"{options.name}.jsonl"
    measured = [row["case"] for row in read_rows(results)]
    cases = benchmark.cases(options.seeds or benchmark.SEEDS)
    wanted = [case for case in cases if all(text in json.dumps(case) for text in options.only)]
    if not wanted:
        parser.error(f"No case of {options.name} mentions {' and '.join(options.only)}.")
    missing = [case for case in wanted if case not in measured]
    if missing and options.name in REAL_SCANS and not options.data:
        parser.error(f"The benchmark {options.name} needs real scans. Give their folder as --data.")

    for case in missing:
        options.work.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f"{options.name}-", dir=options.work)).absolute()
        print(f"Measuring {case} in {scratch}", file=sys.stderr, flush=True)
        append_row(results, case, benchmark.measure(case, options.data, scratch))
        shutil.rmtree(scratch)
    benchmark.report(read_rows(results))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a measurement stops what it has started
    main(sys.argv[1:])
