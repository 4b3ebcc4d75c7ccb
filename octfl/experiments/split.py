"""`octfl data split`: one labelled data folder becomes a federation with known wrong labels."""

import re
import shutil
from collections import Counter
from dataclasses import dataclass
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import get_args

import numpy as np

from octfl.data.cache import Cache, user_cache
from octfl.data.inventory import take_inventory, warn_of_problems
from octfl.data.records import Scan, patient_groups
from octfl.errors import InputError
from octfl.experiments.noise import Noise, Transitions, allowed_mistakes, at_random, by_patient, hardest_first
from octfl.experiments.partition import TEST, partition
from octfl.experiments.truth import write_truth
from octfl.files import new_folder, require_new, require_outside, save_csv
from octfl.progress import log
from octfl.seeds import stream
from octfl.text import natural, suggest


@dataclass(frozen=True)
class SplitFolder:
    """A site, or the test set: its scans by true class, and how many of their labels were made wrong."""

    classes: dict[str, int]
    wrong: int


def _check_arguments(sites: int, alpha: float, noise: str, **shares: float) -> None:
    if sites < 1 or not 0 < alpha < np.inf:
        raise InputError(f"--sites is {sites} and --alpha is {alpha}. Give at least one site, and an alpha above 0.")
    if noise not in get_args(Noise):
        raise InputError(f"There is no noise '{noise}'. {suggest(noise, get_args(Noise))}")
    for name, value in shares.items():
        if not 0 <= value <= 1 or (name, value) == ("test_share", 1):
            raise InputError(f"--{name.replace('_', '-')} is {value}. Give a share from 0 to 1, such as 0.2.")


def _likeness(data: Path, scans: list[Scan], labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """How much each scan looks like each class, by the label check's own features and the true labels."""
    from octfl.methods.check.accounts import class_scores, class_sums  # these import PyTorch
    from octfl.methods.check.whitening import spread_of, whitening
    from octfl.models.weights import initial_weights
    from octfl.training.device import choose_compute
    from octfl.training.embedding import EMBEDDER, embeddings

    weights = initial_weights(EMBEDDER, 2, "imagenet", 0, remedy="Choose another kind of --noise.")
    embedded = embeddings(data, scans, Cache(user_cache()), choose_compute("auto"), weights)
    centre, matrix = whitening([spread_of(embedded)], labels.max() + 1)
    x, one_hot = (embedded.features - centre) @ matrix, np.eye(labels.max() + 1)[labels]
    order = np.argsort(groups, kind="stable")
    by_patient = x[order], groups[order], one_hot[order]
    return class_scores(*by_patient, class_sums(*by_patient))[0][np.argsort(order)]


def _write_folder(folder: Path, data: Path, scans: list[Scan], given: list[str]) -> list[str]:
    """Copy each file into the folder of its given label. `labels.csv` keeps the patients and the frames."""
    names = Counter(PurePosixPath(file).name.casefold() for file in {scan.file for scan in scans})
    copies: dict[str, str] = {}
    for scan, label in zip(scans, given, strict=True):
        if scan.file not in copies:
            name = PurePosixPath(scan.file).name
            safe_label = re.sub(r"[^\w +-]", "_", label)
            copies[scan.file] = f"{safe_label}/{name if names[name.casefold()] == 1 else scan.file}"
            (folder / copies[scan.file]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(data / scan.file, folder / copies[scan.file])
    rows = [(copies[s.file], label, s.patient or "", s.frame) for s, label in zip(scans, given, strict=True)]
    save_csv(folder / "labels.csv", [("file", "label", "patient", "frame"), *rows])
    return [copies[scan.file] for scan in scans]


def split_data(
    data: str | PathLike[str],
    *,
    out: str | PathLike[str],
    sites: int = 5,
    alpha: float = 0.5,
    noisy_share: float = 0.6,
    noise: Noise = "symmetric",
    rate: float = 0.6,
    test_share: float = 0.2,
    seed: int = 0,
    transitions: Transitions | None = None,
) -> dict[str, SplitFolder]:
    """Copy a data folder's labelled scans into sites and a test set, and make some sites' labels wrong.

    A patient's scans, and scans with identical pixels, stay in one place. The true labels go into `truth.csv`.

    Args:
        data: The data folder, which is only read.
        out: The new federation folder.
        sites: How many sites.
        alpha: Of the class-wise Dirichlet split. The smaller, the more the sites' class mixes differ.
        noisy_share: The share of the sites that get wrong labels.
        noise: Which labels change, and to what. `docs/data.md` describes each kind.
        rate: The share of each class's labels that change at a noisy site.
        test_share: The share of the scans that goes to the test set, with right labels.
        seed: Decides the split and the noise. The split does not depend on `noise` or `rate`.
        transitions: The mistakes allowed, from a class to one or more classes.
    """
    source, target = Path(data), Path(out)
    _check_arguments(sites, alpha, noise, noisy_share=noisy_share, rate=rate, test_share=test_share)
    require_new(target)
    require_outside(target, source)
    inventory = take_inventory(source, Cache(user_cache()))
    warn_of_problems(inventory)
    classes = sorted(inventory.class_counts(), key=natural)
    if len(classes) < 2:
        raise InputError(f"{source} has {len(classes)} classes. Give a folder with one sub-folder for each class.")
    scans = [scan for scan in inventory.scans if scan.label is not None]
    if len(scans) < len(inventory.scans):
        log.warning("%d scans without a label are left out of the split.", len(inventory.scans) - len(scans))
    labels, groups = np.array([classes.index(scan.label or "") for scan in scans]), patient_groups(scans)
    allowed = allowed_mistakes(noise, classes, transitions)
    parts = partition(
        labels,
        groups,
        sites=sites,
        alpha=alpha,
        noisy_share=noisy_share,
        test_share=test_share,
        rng=stream(seed, "split"),
    )

    given = labels.copy()
    likeness = _likeness(source, scans, labels, groups) if noise == "hardest" else None
    for site in parts.noisy:
        here, rng = parts.place == site, stream(seed, "noise", site)
        if likeness is not None:
            given[here] = hardest_first(labels[here], likeness[here], allowed, rate)
        elif noise == "patient":
            given[here] = by_patient(labels[here], groups[here], allowed, rate, rng)
        else:
            given[here] = at_random(labels[here], allowed, rate, rng)

    names = {site: f"site-{site + 1:0{len(str(sites))}}" for site in range(sites)} | (
        {TEST: "test"} if test_share else {}
    )
    report, truth = {}, []
    with new_folder(target) as folder:
        for site, name in names.items():
            here = np.flatnonzero(parts.place == site)
            files = _write_folder(folder / name, source, [scans[i] for i in here], [classes[c] for c in given[here]])
            truth += [
                (name, file, scans[i].frame, classes[labels[i]])
                for file, i in zip(files, here, strict=True)
                if site != TEST
            ]
            counts = np.bincount(labels[here], minlength=len(classes)).tolist()
            report[name] = SplitFolder(dict(zip(classes, counts, strict=True)), int((given != labels)[here].sum()))
        write_truth(folder, truth)
    return report
