"""The label check in the federations that hospitals form: own scanners, small sites, few mistakes, coarse labels.

`DATA/looks` must hold six folders, each with the three data sets as one other scanner would give them.
`benchmarks.support.looks` writes such folders.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import octfl
from benchmarks.label_check import CONFIDENCES, edits_by_confidence
from benchmarks.support.federations import COMMON_NAMES, DATA_SETS, LOOK_ALIKES, class_folders
from benchmarks.support.hospitals import Hospitals
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from benchmarks.support.verdicts import VERDICT_HEADER, verdict_counts
from octfl.common.errors import InputError
from octfl.common.seeds import stream
from octfl.experiments.split.truth import read_truth

SEEDS = (11,)
_LOOKS = 6
_SITE_SIZE = 280
_SMALL_FEDERATIONS = 100
_LISTS = (("symmetric", 0.03, 4), ("look-alike", 0.1, 4), ("symmetric", 0.03, 1))
"""Each setting's kind and rate of noise, and its number of sites."""


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed in seeds:
        for look, data in product([*range(_LOOKS), None], DATA_SETS):
            yield {"scenario": "scanners", "seed": seed, "data": data, "look": look}
        for look in range(_LOOKS):
            yield {"scenario": "scanners", "seed": seed, "data": "kermany-train", "look": look, "without": "CNV"}
        for (noise, rate, sites), data, draw in product(_LISTS, DATA_SETS, range(2)):
            layout = {"data": data, "noise": noise, "rate": rate, "sites": sites, "draw": draw}
            yield {"scenario": "lists", "seed": seed, **layout}
        for data, size in product(DATA_SETS, (100, 200)):
            yield {"scenario": "swap", "seed": seed, "data": data, "size": size}
        for draw in range(3):
            yield {"scenario": "coarse", "seed": seed, "draw": draw}
        for draw in range(_SMALL_FEDERATIONS):
            yield {"scenario": "small", "seed": seed, "draw": draw, "fellow_eyes": bool(draw % 2)}


def _looks(data: Path) -> list[Path]:
    looks = sorted((data / "looks").glob("*"))
    if len(looks) != _LOOKS:
        raise InputError(f"{data / 'looks'} needs {_LOOKS} folders. Run 'python -m benchmarks.support.looks {data}'.")
    return looks


def _own_names(source: Path) -> dict[str, str]:
    return {name: name for name in class_folders(source)}


def _run(federation: Path, run: Path, method: str = "label-check", **settings: Any) -> Row:
    summary = octfl.simulate(federation, out=run, method=method, engine="local", **settings)
    return {
        "sites": {name: site["verdict"] for name, site in summary["sites"].items()},
        "edits": sum(site["edits"] for site in summary["sites"].values()),
        "accuracy": summary["test"] and summary["test"]["accuracy"],
        **summary["truth"],
    }


def _scanners(case: Case, data: Path, scratch: Path, rng: np.random.Generator) -> Row:
    """Four sites. The first has 30% wrong labels, and the test set holds new patients of its scanner."""
    looks = _looks(data)
    look = None if case["look"] is None else looks.pop(case["look"])
    source = (look or data) / case["data"]
    others = [data / name for name in DATA_SETS if data / name != source]
    hospitals = Hospitals(scratch / "fed", COMMON_NAMES, rng)
    hospitals.add("test", source, 100, without=case.get("without"))
    hospitals.add("noisy", source, _SITE_SIZE, rate=0.3, without=case.get("without"))
    hospitals.add("a", looks[rng.integers(len(looks))] / DATA_SETS[rng.integers(3)], _SITE_SIZE)
    hospitals.add("b", others[0], _SITE_SIZE)
    hospitals.add("c", others[-1], _SITE_SIZE)
    row = _run(hospitals.folder, scratch / "run", "concord-fast")
    uncorrected = _run(hospitals.folder, scratch / "never", "concord-fast", min_evidence=1e9)  # no site is flagged
    return row | {
        "look": look and look.name,
        "uncorrected": uncorrected["accuracy"],
        "by_confidence": edits_by_confidence(hospitals.folder, scratch / "run"),
    }


def _lists(case: Case, data: Path, scratch: Path, rng: np.random.Generator) -> Row:
    """Few mistakes at every site. Four sites share a data set, and a site alone has 500 scans."""
    source = data / case["data"]
    hospitals = Hospitals(scratch / "fed", _own_names(source), rng)
    size = 500 if case["sites"] == 1 else len(list(source.glob("*/*"))) // case["sites"]
    pairs = {a: b for a, b in LOOK_ALIKES.items() if a in hospitals.class_of and b in hospitals.class_of}
    transitions = pairs if case["noise"] == "look-alike" else None
    for number in range(case["sites"]):
        hospitals.add(f"site-{number}", source, size, rate=case["rate"], noise=case["noise"], transitions=transitions)
    row = _run(hospitals.folder, scratch / "run")
    truth = read_truth(hospitals.folder)
    listed = 0
    for state in (scratch / "run/sites").iterdir():
        suspects = octfl.list_suspects(state)
        first = suspects[: -(-len(suspects) // 20)]
        listed += sum(suspect.label != truth[state.name, suspect.file, suspect.frame] for suspect in first)
    return row | {"listed": listed}


def _swap(case: Case, data: Path, scratch: Path, rng: np.random.Generator) -> Row:
    """Two of three sites swap two classes throughout."""
    source = data / case["data"]
    hospitals = Hospitals(scratch / "fed", _own_names(source), rng)
    pair = {"AMD" if "AMD" in hospitals.class_of else "CNV": "DME"}
    for name, rate in (("a", 0), ("b", 1), ("c", 1)):
        hospitals.add(name, source, case["size"], rate=rate, noise="look-alike", transitions=pair)
    return _run(hospitals.folder, scratch / "run")


def _coarse(case: Case, data: Path, scratch: Path, rng: np.random.Generator) -> Row:
    """Two of four sites of Kermany's scans record only AMD, against the same sites with full labels."""
    source = data / "kermany"
    seed = rng.integers(2**32)
    row = {}
    for key, words in (("full", {}), ("coarse", {"CNV": "AMD", "DRUSEN": "AMD"})):
        hospitals = Hospitals(scratch / key, _own_names(source), np.random.default_rng(seed))
        for name, recorded_as in (("test", {}), ("a", {}), ("b", {}), ("c", words), ("d", words)):
            hospitals.add(name, source, 320, recorded_as=recorded_as)
        class_map = {"AMD": list(words)} if words else {}
        row[key] = _run(hospitals.folder, scratch / f"{key}-run", "concord-fast", class_map=class_map)
    return row


def _small(case: Case, data: Path, scratch: Path, rng: np.random.Generator) -> Row:
    """Two or three sites of 20 to 100 right labels. In half of the federations, each site has its own source."""
    sources = [folder / name for folder in (data, *_looks(data)) for name in DATA_SETS]
    class_of = COMMON_NAMES
    if rng.random() < 0.5:
        sources = [data / DATA_SETS[rng.integers(3)]]
        class_of = _own_names(sources[0]) | ({"NO": "NORMAL"} if sources[0].name == "octdl" else {})
    hospitals = Hospitals(scratch / "fed", class_of, rng)
    for number in range(rng.integers(2, 4)):
        source = sources[rng.integers(len(sources))]
        hospitals.add(f"site-{number}", source, int(rng.integers(20, 101)), fellow_eyes=case["fellow_eyes"])
    return _run(hospitals.folder, scratch / "run")


_SCENARIOS = {"scanners": _scanners, "lists": _lists, "swap": _swap, "coarse": _coarse, "small": _small}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    return _SCENARIOS[case["scenario"]](case, data, scratch, stream(case["seed"], str(case)))


def _scanner_line(runs: list[Row]) -> list[object]:
    counts = np.sum([run["by_confidence"] for run in runs], axis=(0, 1))
    worst = min((run["precision"] for run in runs if run["edits"]), default=1)
    gains = [100 * (run["accuracy"] - run["uncorrected"]) for run in runs]
    precisions = [f"{counts[1] / max(counts[0], 1):.1%}", f"{worst:.1%}"]
    model = [f"{np.mean(gains):+.1f}", f"{min(gains):+.1f}"]
    return [len(runs), *verdict_counts(runs, "sites"), *precisions, mean_percent(runs, "recovery"), *model]


def _report_scanners(rows: list[Row]) -> None:
    lines = [[*key, *_scanner_line(runs)] for key, runs in grouped(rows, "data", "without").items()]
    header = ["runs", *VERDICT_HEADER, "precision", "worst", "recovery", "model's gain", "least"]
    print_table(["noisy site", "without", *header], [*lines, ["all", None, *_scanner_line(rows)]])
    counts = np.sum([run["by_confidence"] for run in rows], axis=0)
    shares = [f"{right / max(edits, 1):.1%} of {edits:,}" for edits, right in counts]
    print_table([f"right edits with confidence from {low}" for low in CONFIDENCES], [shares])


def report(rows: list[Row]) -> None:
    of = {name: [row for row in rows if row["case"]["scenario"] == name] for name in _SCENARIOS}
    if of["scanners"]:
        _report_scanners(of["scanners"])
    lines = [
        [*key, sum(run["listed"] for run in runs), sum(run["wrong"] for run in runs)]
        for key, runs in grouped(of["lists"], "noise", "rate", "sites", "data").items()
    ]
    print_table(["noise", "rate", "sites", "data", "wrong labels in the first 5%", "of"], lines)
    lines = []
    for key, runs in grouped(of["small"] + of["swap"], "scenario", "fellow_eyes").items():
        verdicts = Counter(verdict for run in runs for verdict in run["sites"].values())
        lines.append([*key, len(runs), dict(verdicts), sum(run["edits"] for run in runs)])
    print_table(["scenario", "fellow eyes", "runs", "verdicts", "edits"], lines)
    lines = [
        [f"{row[key]['accuracy']:.1%}" for key in ("full", "coarse")] + [row["coarse"]["edits"]] for row in of["coarse"]
    ]
    print_table(["accuracy with full labels", "with AMD at half of the sites", "edits"], lines)
