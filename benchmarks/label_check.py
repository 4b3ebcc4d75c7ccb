"""The label check over a grid of splits and noise, and in the situations that should be hard for it."""

import io
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from PIL import Image

import octfl
from benchmarks.common import measure_once, parser, print_table, recorded
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import patient_groups
from octfl.seeds import stream

PAPER_NOISE = [("symmetric", r / 10) for r in range(3, 10)] + [("asymmetric", r / 10) for r in range(4, 10)]
SOME_NOISE = [("symmetric", 0.6), ("asymmetric", 0.6)]
ALPHAS = (2, 0.5, 0.1)
SMALL = {"sites": 3, "scans": 450, "test_share": 0}
SCENARIOS: dict[str, tuple[list[tuple[str, float]], tuple[float, ...], dict[str, Any]]] = {
    "grid": ([("symmetric", 0), *PAPER_NOISE], ALPHAS, {}),
    "450 scans, 1 of 3 sites noisy": (SOME_NOISE, ALPHAS, SMALL | {"noisy_share": 1 / 3}),
    "450 scans, 2 of 3 sites noisy": (SOME_NOISE, ALPHAS, SMALL | {"noisy_share": 2 / 3}),
    "two classes (CNV, DRUSEN)": (SOME_NOISE, (0.5,), {"classes": ["CNV", "DRUSEN"]}),
    "9 of 10 sites noisy": (SOME_NOISE, (0.5,), {"sites": 10, "noisy_share": 0.9}),
    "mild noise, 0.1": ([("symmetric", 0.1), ("asymmetric", 0.1)], (0.5,), {}),
    "mild noise, 0.2": ([("symmetric", 0.2), ("asymmetric", 0.2)], (0.5,), {}),
    "the hardest scans are wrong": ([("hardest", 0.2), ("hardest", 0.4)], (0.5,), {}),
    "a patient's scans share a mistake": ([("patient", 0.3), ("patient", 0.6)], (0.5,), {}),
    **{
        f"a clean site with {change}": ([("symmetric", 0), ("symmetric", 0.6)], (2,), {"change": change})
        for change in ("JPEG quality 15", "half the resolution", "a tilt of 10 degrees")
    },
    "a clean site five times the others": (
        [("symmetric", 0), ("symmetric", 0.6)],
        (2,),
        {"sites": 9, "noisy_share": 2 / 9, "merge": 5},
    ),
}


def subset(data: Path, out: Path, seed: int, scans: int | None, classes: list[str] | None) -> Path:
    """Link to some classes, or to random whole patients with about that many scans."""
    kept = [scan for scan in take_inventory(data, Cache(user_cache())).scans if not classes or scan.label in classes]
    groups = patient_groups(kept)
    order = stream(seed, "subset").permutation(groups.max() + 1)
    chosen = set(order[np.cumsum(np.bincount(groups)[order]) <= (scans or len(kept))])
    for scan in (scan for scan, group in zip(kept, groups, strict=True) if group in chosen):
        (out / scan.file).parent.mkdir(parents=True, exist_ok=True)
        (out / scan.file).symlink_to((data / scan.file).absolute())
    return out


def shift(site: Path, change: str) -> None:
    """Change a site's scans in a way that the check's scanner imitation does not."""
    for path in site.glob("*/*"):
        image = Image.open(io.BytesIO(path.read_bytes())).convert("L")
        if "resolution" in change:
            image = image.reduce(2)
        elif "tilt" in change:
            image = image.rotate(10, Image.Resampling.BILINEAR)
        image.save(path, "JPEG", quality=15 if "JPEG" in change else 95)


def build(data: Path, scratch: Path, scenario: str, **split: Any) -> Path:
    """The scenario's federation. Which sites are left clean does not depend on the rate."""
    options, federation = dict(SCENARIOS[scenario][2]), scratch / "fed"
    scans, classes, change, merge = (options.pop(key, None) for key in ("scans", "classes", "change", "merge"))
    if scans or classes:
        data = subset(data, scratch / "data", split["seed"], scans, classes)
    octfl.split_data(data, out=federation, **options, **split)
    if change or merge:
        probe = octfl.split_data(data, out=scratch / "probe", **options, alpha=split["alpha"], seed=split["seed"])
        first, *others = (federation / name for name, folder in probe.items() if not folder.wrong and name != "test")
        if change:
            shift(first, change)
        for site in others[: merge - 1] if merge else ():
            shutil.copytree(site, first, dirs_exist_ok=True)
            shutil.rmtree(site)
            (first / "labels.csv").unlink()  # the class folders hold the same labels
    return federation


def cases(seeds: list[int]) -> Iterator[dict[str, Any]]:
    """Every run of every scenario."""
    for scenario, (noises, alphas, _) in SCENARIOS.items():
        for seed, alpha, (noise, rate) in product(seeds, alphas, noises):
            yield {"scenario": scenario, "seed": seed, "alpha": alpha, "noise": noise, "rate": rate}


def table_row(name: str, rows: list[dict[str, Any]]) -> list[object]:
    """Counts of sites, and the mean over runs of each share."""
    sites = [(site in row["noisy_sites"], found[0]) for row in rows for site, found in row["sites"].items()]
    clean, noisy = ([verdict for is_noisy, verdict in sites if is_noisy == kind] for kind in (False, True))
    shares = (
        [row[key] for row in rows if row[key] is not None] for key in ("recovery", "precision", "false_corrections")
    )
    return [
        name,
        len(rows),
        f"{clean.count('noisy')} of {len(clean)}",
        f"{noisy.count('noisy')} of {len(noisy)}" if noisy else None,
        sum(verdict == "undetermined" for _, verdict in sites),
        *(float(mean(values)) if values else None for values in shares),
    ]


def report(name: str) -> None:
    """Print the grid by noise and by alpha, then the other scenarios."""
    rows = sorted(
        recorded(name),
        key=lambda row: (
            list(SCENARIOS).index(row["case"]["scenario"]),
            row["case"]["noise"] != "symmetric",
            row["case"]["rate"],
        ),
    )
    by_noise, by_alpha, others = defaultdict(list), defaultdict(list), defaultdict(list)
    for row in rows:
        case = row["case"]
        if case["scenario"] != "grid":
            others[case["scenario"]].append(row)
            continue
        by_noise[f"{case['noise']} {case['rate']}" if case["rate"] else "no noise"].append(row)
        by_alpha[f"all, α = {case['alpha']}"].append(row)
    grid = by_noise | by_alpha | {"**all**": [row for rows in by_alpha.values() for row in rows]}
    header = [
        "",
        "runs",
        "clean sites flagged",
        "noisy sites found",
        "undetermined",
        "recovery",
        "precision",
        "right labels spoiled",
    ]
    for groups in (grid, others):
        print_table(header, [table_row(title, rows) for title, rows in groups.items()])
    print("Edits when all labels are right:", sum(row["edits"] for row in rows if not row["noisy_sites"]))


def main() -> None:
    """Run what is not yet recorded, and print the tables."""
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--seeds", nargs="*", type=int, default=[3, 4, 5])
    arguments.add_argument("--only", default="", help="run the scenarios whose name holds this text")
    arguments.add_argument("--results", default="label-check", help="the name of the result file")
    given = arguments.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)

    def measure(**case: Any) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=given.work) as scratch:
            federation = build(given.data, Path(scratch), **case)
            summary = octfl.simulate(federation, out=Path(scratch, "run"), method="label-check", engine="local")
        sites = {
            name: [site["verdict"], *(site["evidence"].get(key) for key in ("log_likelihood_gain", "noise_rate"))]
            for name, site in summary["sites"].items()
        }
        return {"sites": sites, "edits": sum(site["edits"] for site in summary["sites"].values()), **summary["truth"]}

    for case in cases(given.seeds):
        if given.only in case["scenario"]:
            measure_once(given.results, case, measure)
    report(given.results)


if __name__ == "__main__":
    main()
