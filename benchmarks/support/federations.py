"""Federations for the benchmarks. Each is written to `fed` in a scratch folder."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import octfl
from benchmarks.support.features import scans_of
from octfl.common.seeds import stream
from octfl.data.cases import patient_groups
from octfl.data.records import Scan
from octfl.experiments.split.noise import at_random
from octfl.experiments.split.truth import write_truth
from octfl.storage.files import save_csv

DATA_SETS = ("octdl", "kermany-train", "kermany")
LOOK_ALIKES = {"CNV": "DRUSEN", "DME": "RVO", "ERM": "VID"}
CHANGES = {
    "JPEG quality 15": lambda image: image,
    "half the resolution": lambda image: image.reduce(2),
    "a tilt of 10 degrees": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
    "sideways scans": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "scans upside down": lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
}
COMMON_NAMES = {"AMD": "AMD", "CNV": "AMD", "DRUSEN": "AMD", "DME": "DME", "NO": "NORMAL", "NORMAL": "NORMAL"}


def class_folders(folder: Path) -> list[str]:
    """List a data set's classes, in order."""
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def four_sites(folder: Path, scratch: Path, seed: int, rate: float, **options: Any) -> Path:
    """Make the usual split: four sites at α = 5, two of them with symmetric noise at `rate`, and a test set."""
    options = {"sites": 4, "alpha": 5, "noisy_share": 0.5} | options
    octfl.split_data(folder, out=scratch / "fed", rate=rate, seed=seed, **options)
    return scratch / "fed"


def _link(scan: Scan, folder: Path, out: Path) -> None:
    (out / scan.file).parent.mkdir(parents=True, exist_ok=True)
    (out / scan.file).symlink_to((folder / scan.file).absolute())


def _subset(folder: Path, out: Path, seed: int, size: int) -> Path:
    """Link to random whole patients with about `size` scans in all."""
    scans = scans_of(folder)
    groups = patient_groups(scans)
    order = stream(seed, "subset").permutation(groups.max() + 1)
    chosen = order[np.cumsum(np.bincount(groups)[order]) <= size]
    for index in np.flatnonzero(np.isin(groups, chosen)):
        _link(scans[index], folder, out)
    return out


def _change_scans(site: Path, change: str) -> None:
    for path in site.glob("*/*"):
        with Image.open(path) as original:
            changed = CHANGES[change](original.convert("L"))
        changed.save(path, "JPEG", quality=15 if "JPEG" in change else 95)


def _merge_sites(first: Path, others: list[Path]) -> None:
    for site in others:
        shutil.copytree(site, first, dirs_exist_ok=True)
        shutil.rmtree(site)
    (first / "labels.csv").unlink()  # the class folders hold the same labels


def _noise_options(noise: str, classes: list[str]) -> dict[str, Any]:
    """`ring` moves a label to the next class by name. The look-alikes are fixed, so that no features choose them."""
    if noise == "ring":
        following = [*classes[1:], classes[0]]
        return {"noise": "asymmetric", "transitions": dict(zip(classes, following, strict=True))}
    if noise == "look-alike":
        pairs = {first: second for first, second in LOOK_ALIKES.items() if first in classes and second in classes}
        return {"noise": noise, "transitions": pairs}
    return {"noise": noise}


def split(
    folder: Path,
    scratch: Path,
    *,
    noise: str,
    sites: int,
    noisy: int,
    scans: int | None = None,
    change: str | None = None,
    merge: int | None = None,
    **options: Any,
) -> Path:
    """Split one data set, by default without a test set.

    Args:
        noisy: How many of the sites get wrong labels.
        scans: Use only about this many scans.
        change: One of `CHANGES`, to apply to a clean site's scans.
        merge: Make one site of this many clean ones.
        **options: Those of `split_data`.
    """
    federation = scratch / "fed"
    if scans:
        folder = _subset(folder, scratch / "data", options["seed"], scans)
    options = {"test_share": 0} | options | _noise_options(noise, class_folders(folder))
    made = octfl.split_data(folder, out=federation, sites=sites, noisy_share=noisy / sites, **options)
    clean = [federation / name for name, site in made.items() if not site.wrong and name != "test"]
    if change:
        _change_scans(clean[0], change)
    if merge:
        _merge_sites(clean[0], clean[1:merge])
    return federation


def three_sources(data: Path, scratch: Path, noisy: str | None, rate: float, seed: int) -> Path:
    """Make each data set a site, with AMD, DME and NORMAL. A patient in both of Kermany's sets is kept once."""
    federation = scratch / "fed"
    classes = sorted(set(COMMON_NAMES.values()))
    uncurated_patients = {scan.patient for scan in scans_of(data / "kermany-train")}
    truth = []
    for name in DATA_SETS:
        scans = [scan for scan in scans_of(data / name) if scan.label in COMMON_NAMES]
        if name == "kermany":
            scans = [scan for scan in scans if scan.patient not in uncurated_patients]
        true = np.array([classes.index(COMMON_NAMES[scan.label or ""]) for scan in scans])
        given = at_random(true, ~np.eye(3, dtype=bool), rate if name == noisy else 0, stream(seed, "noise"))
        for scan in scans:
            _link(scan, data / name, federation / name)
        rows = [(scan.file, classes[label], scan.patient) for scan, label in zip(scans, given, strict=True)]
        save_csv(federation / name / "labels.csv", [("file", "label", "patient"), *rows])
        truth += [(name, scan.file, scan.frame, classes[label]) for scan, label in zip(scans, true, strict=True)]
    write_truth(federation, truth)
    return federation
