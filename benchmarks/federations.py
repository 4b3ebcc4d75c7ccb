"""Federations of real scans for the label check's benchmark. `data` holds the three data sets, a folder each."""

import io
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import octfl
from octfl.common.seeds import stream
from octfl.data.cache.store import Cache, user_cache
from octfl.data.inventory.folder import take_inventory
from octfl.data.records import Scan, patient_groups
from octfl.experiments.split.noise import at_random
from octfl.experiments.split.truth import write_truth
from octfl.storage.files import save_csv

DATA_SETS = ("octdl", "kermany-train", "kermany")
LOOK_ALIKES = {"CNV": "DRUSEN", "DME": "RVO", "ERM": "VID"}
_COMMON_NAMES = {"AMD": "AMD", "CNV": "AMD", "DRUSEN": "AMD", "DME": "DME", "NO": "NORMAL", "NORMAL": "NORMAL"}
CHANGES = {
    "JPEG quality 15": lambda image: image,
    "half the resolution": lambda image: image.reduce(2),
    "a tilt of 10 degrees": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
    "sideways scans": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "scans upside down": lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM),
}


def _scans(folder: Path) -> list[Scan]:
    return list(take_inventory(folder, Cache(user_cache())).scans)


def _link(scan: Scan, folder: Path, out: Path) -> None:
    (out / scan.file).parent.mkdir(parents=True, exist_ok=True)
    (out / scan.file).symlink_to((folder / scan.file).absolute())


def _subset(folder: Path, out: Path, seed: int, scans: int | None, classes: list[str] | None) -> Path:
    """Link to some classes, or to random whole patients with about that many scans."""
    kept = [scan for scan in _scans(folder) if not classes or scan.label in classes]
    groups = patient_groups(kept)
    order = stream(seed, "subset").permutation(groups.max() + 1)
    for i in np.flatnonzero(np.isin(groups, order[np.cumsum(np.bincount(groups)[order]) <= (scans or len(kept))])):
        _link(kept[i], folder, out)
    return out


def _change_scans(site: Path, change: str) -> None:
    for path in site.glob("*/*"):
        image = CHANGES[change](Image.open(io.BytesIO(path.read_bytes())).convert("L"))
        image.save(path, "JPEG", quality=15 if "JPEG" in change else 95)


def _noise_options(noise: str, folder: Path) -> dict[str, Any]:
    """`ring` moves a label to the next class by name. The look-alikes are fixed, so that no features choose them."""
    classes = sorted(path.name for path in folder.iterdir() if path.is_dir())
    if noise == "ring":
        return {"noise": "asymmetric", "transitions": dict(zip(classes, [*classes[1:], classes[0]], strict=True))}
    if noise == "look-alike":
        return {"noise": noise, "transitions": {a: b for a, b in LOOK_ALIKES.items() if {a, b} <= set(classes)}}
    return {"noise": noise}


def split(folder: Path, scratch: Path, *, noise: str, sites: int, noisy: int, **options: Any) -> Path:
    """Split one data set.

    Args:
        **options: Those of `split_data`, and `scans` or `classes` to take only some, `change` for a clean site's
            scans, and `merge` to make one site of that many clean ones.
    """
    federation, options = scratch / "fed", {"test_share": 0, "sites": sites, "noisy_share": noisy / sites} | options
    scans, classes, change, merge = (options.pop(key, None) for key in ("scans", "classes", "change", "merge"))
    if scans or classes:
        folder = _subset(folder, scratch / "data", options["seed"], scans, classes)
    made = octfl.split_data(folder, out=federation, **options, **_noise_options(noise, folder))
    if change or merge:
        first, *others = (federation / name for name, site in made.items() if not site.wrong and name != "test")
        if change:
            _change_scans(first, change)
        for site in others[: merge - 1] if merge else ():
            shutil.copytree(site, first, dirs_exist_ok=True)
            shutil.rmtree(site)
            (first / "labels.csv").unlink()  # the class folders hold the same labels
    return federation


def three_sources(data: Path, scratch: Path, noisy: str | None, rate: float, seed: int) -> Path:
    """Each data set as a site of its own, as AMD, DME and NORMAL. A patient of both of Kermany's sets is kept once."""
    federation, classes, truth = scratch / "fed", sorted(set(_COMMON_NAMES.values())), []
    uncurated = {scan.patient for scan in _scans(data / "kermany-train")}
    for name in DATA_SETS:
        scans = [scan for scan in _scans(data / name) if scan.label in _COMMON_NAMES]
        scans = [scan for scan in scans if name != "kermany" or scan.patient not in uncurated]
        true = np.array([classes.index(_COMMON_NAMES[scan.label or ""]) for scan in scans])
        given = at_random(true, ~np.eye(3, dtype=bool), rate * (name == noisy), stream(seed, "noise"))
        for scan in scans:
            _link(scan, data / name, federation / name)
        rows = [(scan.file, classes[label], scan.patient) for scan, label in zip(scans, given, strict=True)]
        save_csv(federation / name / "labels.csv", [("file", "label", "patient"), *rows])
        truth += [(name, scan.file, scan.frame, classes[label]) for scan, label in zip(scans, true, strict=True)]
    write_truth(federation, truth)
    return federation
