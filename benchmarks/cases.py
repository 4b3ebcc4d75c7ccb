"""The label check and `concord-fast` on cases of about 30 slices, assembled from single scans.

`--release` names a checkout of a version without cases, which is run on the same federations.
"""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

from safetensors.numpy import load_file

import octfl
from benchmarks import federations
from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.data.cache.store import Cache, user_cache
from octfl.data.cases import healthy_class
from octfl.data.inventory.folder import take_inventory
from octfl.inference.results import by_volume
from octfl.models.trunks import DINOV2
from octfl.storage.files import read_mapping, save_csv
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder

DATA_SETS = {
    "octdl": ("octdl", None),
    "octdl, four classes": ("octdl", ["AMD", "DME", "ERM", "NO"]),
    "kermany-train": ("kermany-train", None),
    "kermany": ("kermany", None),
}
WHOLE_SETS = ("octdl", "kermany")
RATES = (0, 0.3)
SLICES, SUSPICIOUS = 30, 3
_SITES: dict[str, Any] = {"sites": 4, "alpha": 5, "noisy_share": 0.5}


def _rows(folder: Path) -> list[list[str]]:
    with (folder / "labels.csv").open(newline="") as file:
        return [row[:3] for row in csv.reader(file)][1:]


def _right_without_rule(run: Path, test: Path) -> dict[str, int]:
    """The test cases that the mean of their slices gets right, and that `--healthy` does."""
    inventory = take_inventory(test, cache := Cache(user_cache()))
    classes = read_mapping(run / "summary.json")["classes"]
    embed = Embedder(test, inventory.scans, cache, choose_compute("cpu"))
    probabilities = embed.classify(DINOV2, load_file(run / "model/model.safetensors"))
    true = {scan.volume: scan.label for scan in inventory.scans}
    return {
        name: sum(row.label == true[row.file] for row in by_volume(inventory, classes, probabilities, healthy).rows)
        for name, healthy in (("mean", None), ("healthy", classes[healthy_class(classes) or 0]))
    }


def _outcome(summary: dict[str, Any]) -> dict[str, Any]:
    truth, verdicts = summary["truth"], {name: site["verdict"] for name, site in summary["sites"].items()}
    edited = sum(site["edits"] for site in summary["sites"].values())
    return {"verdicts": verdicts, "slices_edited": edited, **truth}


def _federation(data: Path, name: str, scratch: Path, seed: int, rate: float) -> Path:
    folder, classes = DATA_SETS[name]
    options = {"alpha": 5, "test_share": 0.2, "cases": SLICES, "seed": seed, "rate": rate, "classes": classes}
    return federations.split(data / folder, scratch, noise="symmetric", sites=4, noisy=2, **options)


def whole_eyes(fed: Path, run: Path) -> dict[str, Any]:
    """Run `concord-fast` on assembled cases."""
    summary, tested = octfl.simulate(fed, out=run, method="concord-fast", engine="local"), len(_rows(fed / "test"))
    cases = sum(len(_rows(fed / site)) for site in summary["sites"])
    return _outcome(summary) | {"cases": cases, "tested": tested, "right": round(summary["test"]["accuracy"] * tested)}


def in_release(fed: Path, run: Path, checkout: Path, cache: Path) -> dict[str, Any]:
    """Run the release's `concord-fast`, and score its model by case. Its own scores of edits count slices."""
    test = (fed / "test").rename(fed.with_name("test"))
    command = [sys.executable, "-m", "octfl", "simulate", str(fed), "--method", "concord-fast", "--engine", "local"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OCTFL_CACHE": str(cache)}
    subprocess.run([*command, "--out", run], cwd=checkout, env=environment, check=True, stdout=sys.stderr)
    return _outcome(read_mapping(run / "summary.json")) | {"tested": len(_rows(test))} | _right_without_rule(run, test)


def six_cases(data: Path, scratch: Path, seed: int) -> dict[str, Any]:
    """Add six eyes of other patients to a noisy site of single scans: three healthy, and three diseased.

    One of the diseased is recorded as healthy. In each healthy eye, three slices are replaced by diseased scans.
    """
    fed, eyes = scratch / "fed", scratch / "eyes"
    made = octfl.split_data(data, out=fed, **_SITES, rate=0.4, seed=seed)
    site = fed / next(name for name, folder in made.items() if folder.wrong)
    octfl.split_data(fed / "test", out=eyes, sites=1, noisy_share=0, test_share=0, cases=SLICES, seed=seed)
    shutil.rmtree(fed / "test")
    source, classes = eyes / "site-1", list(made["test"].classes)
    normal = classes[healthy_class(classes) or 0]
    healthy, diseased = ([row for row in _rows(source) if (row[1] == normal) == is_] for is_ in (True, False))
    for (eye, *_), (spare, *_) in zip(healthy[:3], diseased[3:], strict=False):
        lesion = sorted((source / spare).iterdir())
        for path in sorted((source / eye).iterdir())[:SUSPICIOUS]:
            shutil.copyfile(lesion[len(lesion) // 2], path)
    chosen = [*healthy[:3], *diseased[:3]]
    for eye, *_ in chosen:
        shutil.copytree(source / eye, site / eye)
    wrong, true, patient = chosen.pop()
    save_csv(site / "labels.csv", [("file", "label", "patient"), *_rows(site), *chosen, (wrong, normal, patient)])
    octfl.simulate(fed, out=scratch / "run", method="label-check", engine="local")
    final = defaultdict(set)
    for row in octfl.export_labels(scratch / "run/sites" / site.name):
        final[row.file.rpartition("/")[0]].add(row.label)
    return {
        "true": true,
        "changed_whole": len(final[wrong]) == 1 and final[wrong] != {normal},
        "corrected": final[wrong] == {true},
        "others_changed": sum(final[eye] != {label} for eye, label, _ in chosen),
    }


def _check_row(runs: list[dict[str, Any]]) -> list[object]:
    flags = [(verdict, site in run["noisy_sites"]) for run in runs for site, verdict in run["verdicts"].items()]
    noisy, clean = ([verdict for verdict, is_ in flags if is_ == wanted] for wanted in (True, False))
    wrong, corrected = (sum(run[key] for run in runs) for key in ("wrong", "corrected"))
    edits = sum(round(run["corrected"] / run["precision"]) for run in runs if run["precision"])
    return [
        f"{noisy.count('noisy')} of {len(noisy)}" if noisy else None,
        f"{clean.count('noisy')} of {len(clean)}",
        sum(verdict == "undetermined" for verdict, _ in flags),
        sum(run["slices_edited"] for run in runs),
        corrected / wrong if wrong else None,
        corrected / edits if edits else None,
    ]


def print_tables(rows: list[dict[str, Any]]) -> None:
    """Pool the seeds. Accuracies are of those that the release was run on too."""

    def runs(data: str, **case: Any) -> list[dict[str, Any]]:
        return [row for row in rows if row["case"] == {"data": data, "seed": row["case"]["seed"], **case}]

    def accuracy(found: list[dict[str, Any]], key: str) -> float | None:
        return sum(run[key] for run in found) / sum(run["tested"] for run in found) if found else None

    checks, accuracies = [], []
    for data, rate in product(DATA_SETS, RATES):
        now, before = runs(data, rate=rate), runs(data, rate=rate, release=True)
        for version, found in (("cases", now), ("slices (release)", before)):
            checks += [[data, f"{rate:.0%}", version, len(found), *_check_row(found)]] if found else []
        now = [run for run in now if any(run["case"]["seed"] == old["case"]["seed"] for old in before)]
        scores = accuracy(now, "right"), accuracy(before, "mean"), accuracy(before, "healthy")
        accuracies += [[data, f"{rate:.0%}", sum(run["tested"] for run in now), *scores]] if now else []
    findings = ["found", "accused", "undetermined", "slices edited", "recovery", "precision"]
    print_table(["data", "wrong", "judged by", "runs", *findings], checks)
    print_table(["data", "wrong", "test cases", "accuracy", "release", "release, `--healthy`"], accuracies)
    keys = ("changed_whole", "corrected", "others_changed")
    print_table(
        ["data", "runs", "changed whole", "to its true class", "other cases changed"],
        [[data, len(runs(data)), *(sum(run[key] for run in runs(data)) for key in keys)] for data in WHOLE_SETS],
    )


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--seeds", nargs="*", type=int, default=[4, 5, 6])
    arguments.add_argument("--release", type=Path, help="run this checkout in place of the present version")
    arguments.add_argument("--only", nargs="*", default=list(DATA_SETS), help="the data sets to run")
    arguments.add_argument("--results", default="cases", help="the name of the result file")
    given = arguments.parse_args()
    (work := given.work.absolute()).mkdir(parents=True, exist_ok=True)

    def measure(data: str, seed: int, rate: float | None = None, release: bool = False) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            if rate is None:
                return six_cases(given.data / data, Path(scratch), seed)
            fed, run = _federation(given.data, data, Path(scratch), seed, rate), Path(scratch, "run")
            return in_release(fed, run, given.release.absolute(), work / "cache") if release else whole_eyes(fed, run)

    if given.release:
        cases = [{"data": data, "rate": rate, "release": True} for data, rate in product(WHOLE_SETS, RATES)]
    else:
        cases = [{"data": data, "rate": rate} for data, rate in product(DATA_SETS, RATES)]
        cases += [{"data": data} for data in WHOLE_SETS]
    for seed, case in product(given.seeds, [case for case in cases if case["data"] in given.only]):
        measure_once(given.results, {"seed": seed, **case}, measure)
    print_tables(recorded(given.results))


if __name__ == "__main__":
    main()
