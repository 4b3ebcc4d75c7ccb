"""Each method on the problem that it was made for, against FedAvg with as many rounds, on a frozen trunk."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import octfl
from benchmarks.support.results import Case, Row, grouped, mean_percent, print_table
from octfl.experiments.split.truth import read_truth
from octfl.federation.personalization.scores import site_scores, worst_quarter

SEEDS = (4, 5, 6)
_SETTINGS: dict[str, Any] = {
    "backbone": "frozen:dinov2-small",
    "evaluate_every": 99,
    "threads": 1,
    "secure_aggregation": False,
}
_ALL_NOISY = {"noisy_share": 1, "rate": 0.4}
_CACHED_VIEWS = {"fedrg": 1, "fedgrc": 1, "sage": 1, "tabasco": 0}  # TABASCO's authors use only weak views
_FEWEST_PATIENTS = 5  # a site's default `min_class_count`


@dataclass(frozen=True)
class Problem:
    """A data set, the options of its split into five sites, and the measure that decides."""

    data: str
    split: dict[str, Any]
    measure: str
    settings: dict[str, Any] = field(default_factory=dict)


_PROBLEMS = {
    "fedrg": Problem("kermany", {"alpha": 0.1, **_ALL_NOISY}, "accuracy"),
    "tabasco": Problem("octdl", {"alpha": 2, **_ALL_NOISY}, "balanced_accuracy"),
    "fedgrc": Problem("kermany", {"alpha": 0.1, "noisy_share": 0}, "floor_at_25", {"holdback": 0.2}),
    "fedgrc on octdl": Problem("octdl", {"alpha": 0.1, "noisy_share": 0}, "floor_at_25", {"holdback": 0.2}),
    "cafedcl": Problem("octdl", {"alpha": 0.1, "noisy_share": 0}, "macro_f1"),
    "sage": Problem("kermany", {"alpha": 2, "noisy_share": 0, "labelled_share": 0.05}, "accuracy"),
    "rofl": Problem("octdl", {"alpha": 2, **_ALL_NOISY}, "accuracy"),
    "fedned": Problem("octdl", {"alpha": 2, "noisy_share": 0.4, "rate": 0.9}, "accuracy"),
}


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    """Each problem has a run of the method that its name begins with, and one of FedAvg."""
    for seed, problem in product(seeds, _PROBLEMS):
        for method in (problem.split()[0], "fedavg"):
            yield {"problem": problem, "seed": seed, "method": method}


def _epochs_to_match_sage(federation: Path) -> int:
    """The local epochs at which FedAvg takes at least the steps of SAGE, which has one for 64 unlabelled scans."""
    sage_steps = 0
    fedavg_steps = 0
    for site in federation.glob("site-*"):
        report = octfl.check_data(site)
        labelled = sum(report.classes.values())
        sage_steps += math.ceil((report.samples - labelled) / 64)
        fedavg_steps += math.ceil(labelled / 32)
    return math.ceil(sage_steps / fedavg_steps)


def _floor_at_25(summary: dict[str, Any], run: Path) -> float | None:
    """F@25 of the personal heads, or else of the shared model over the classes that each site could have reported."""
    if "personal_heads" in summary["closing"]["measures"]:
        return summary["closing"]["measures"]["personal_heads"]["floor_at_25"]
    floors = []
    for name, site in summary["sites"].items():
        state = run / "sites" / name
        held_back = {row.file for row in octfl.export_labels(state, held_back=True)}
        patients = defaultdict(list)
        for row in octfl.export_labels(state):
            if row.file not in held_back:
                patients[summary["classes"].index(row.label)].append(row.patient)
        counts = {label: len(ids) for label, ids in patients.items() if len(set(ids)) >= _FEWEST_PATIENTS}
        test = np.array(summary["test_confusion"])
        local = np.array(site["held_back"]["confusion"]) if site["held_back"] else np.zeros_like(test)
        floors.append(site_scores(local, test if counts else None, counts)["floor"])
    return worst_quarter(floors)


def _suspects(federation: Path, run: Path) -> Row:
    """Score the method's selection alone: the scans that it ends up suspecting, against the true labels."""
    truth = read_truth(federation)
    wrong = set()
    suspected = set()
    for state in (run / "sites").iterdir():
        for row in octfl.export_labels(state):
            if row.original_label not in (None, truth[state.name, row.file, row.frame]):
                wrong.add((state.name, row.file))
        latest = {entry["file"]: entry["action"] for entry in octfl.audit_entries(state) if entry["scan"]}
        suspected |= {(state.name, file) for file, action in latest.items() if action == "suspect"}
    if not (wrong and suspected):
        return {}
    found = len(wrong & suspected)
    return {"suspects_wrong": found / len(suspected), "wrong_suspected": found / len(wrong)}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    problem = _PROBLEMS[case["problem"]]
    federation = scratch / "fed"
    run = scratch / "run"
    octfl.split_data(data / problem.data, out=federation, seed=case["seed"], **problem.split)
    settings = _SETTINGS | problem.settings | {"seed": case["seed"]}
    if case["method"] in _CACHED_VIEWS:
        settings["cached_views"] = _CACHED_VIEWS[case["method"]]
    if case["method"] == "fedned":
        settings["identify"] = "published"
    if (case["problem"], case["method"]) == ("sage", "fedavg"):
        settings["local_epochs"] = _epochs_to_match_sage(federation)
    summary = octfl.simulate(federation, out=run, method=case["method"], engine="local", scores_only=True, **settings)
    confusion = np.array(summary["test_confusion"])
    tested = confusion.sum(axis=1) > 0
    row = summary["test"] | _suspects(federation, run)
    row["balanced_accuracy"] = fmean(confusion.diagonal()[tested] / confusion.sum(axis=1)[tested])
    row["classes_answered"] = int(np.count_nonzero(confusion.sum(axis=0)))
    if problem.measure == "floor_at_25":
        row["floor_at_25"] = _floor_at_25(summary, run)
    return row


def report(rows: list[Row]) -> None:
    shares = ("accuracy", "balanced_accuracy", "macro_f1", "suspects_wrong", "wrong_suspected")
    lines = []
    for (problem, method), runs in grouped(rows, "problem", "method").items():
        deciding = _PROBLEMS[problem].measure
        by_seed = ", ".join(f"{run[deciding]:.1%}" for run in runs)
        answered = ", ".join(str(run["classes_answered"]) for run in runs)
        means = [mean_percent(runs, share) for share in shares]
        lines.append([problem, method, deciding, mean_percent(runs, deciding), by_seed, *means, answered])
    print_table(["problem", "method", "measure", "mean", "by seed", *shares, "classes answered"], lines)
