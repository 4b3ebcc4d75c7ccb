"""`octfl data split`: one labelled data folder becomes a federation with known wrong labels."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import get_args

import numpy as np

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.seeds import stream
from octfl.common.text import natural, suggest
from octfl.data.cache.store import Cache, user_cache
from octfl.data.cases import case_numbers, patient_groups
from octfl.data.inventory.folder import take_inventory, warn_of_problems
from octfl.data.options import given_reading, reading_for
from octfl.data.records import Inventory, Scan
from octfl.experiments.split.assembling import assemble
from octfl.experiments.split.looks import scanning_sites, site_looks
from octfl.experiments.split.noise import Noise, Transitions, allowed_mistakes, at_random, by_patient, hardest_first
from octfl.experiments.split.partition import TEST, partition
from octfl.experiments.split.runnable import require_runnable
from octfl.experiments.split.site_folder import write_case_folder, write_site_folder
from octfl.experiments.split.truth import write_truth
from octfl.experiments.split.unlabelling import keep_labels
from octfl.federation.protocol.messages import MAX_CLASSES
from octfl.storage.files import new_folder, require_new, require_outside

_MAX_SLICES = 512


@dataclass(frozen=True)
class SplitFolder:
    """A site, or the test set: its scans or cases by true class, and how many of their labels are wrong or absent.

    `look` names the site's own look, if it has one.
    """

    classes: dict[str, int]
    wrong: int
    unlabelled: int = 0
    look: str | None = None


def _check_arguments(sites: int, alpha: float, noise: str, cases: int | None, **shares: float) -> None:
    if cases is not None and not 2 <= cases <= _MAX_SLICES:
        raise InputError(f"--cases is {cases}. Give a number of slices from 2 to {_MAX_SLICES}, such as 30.")
    if sites < 1 or not 0 < alpha < np.inf:
        raise InputError(f"--sites is {sites} and --alpha is {alpha}. Give at least one site, and an alpha above 0.")
    if noise not in get_args(Noise):
        raise InputError(f"There is no noise '{noise}'. {suggest(noise, get_args(Noise))}")
    for name, value in shares.items():
        if not 0 <= value <= 1 or (name == "test_share" and value == 1):
            raise InputError(f"--{name.replace('_', '-')} is {value}. Give a share from 0 to 1, such as 0.2.")
    if not shares["labelled_share"]:
        raise InputError("--labelled-share is 0, which leaves nothing to learn from. Give a share such as 0.1.")


def _labelled_scans(inventory: Inventory, source: Path) -> tuple[list[Scan], list[str]]:
    """Return the scans that have a label, and their classes in order."""
    classes = sorted(inventory.class_counts(), key=natural)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{source} has {len(classes)} classes, and a run takes 2 to {MAX_CLASSES}. Give a folder with one "
            "sub-folder for each class, or a table of labels."
        )
    scans = [scan for scan in inventory.scans if scan.label is not None]
    if len(scans) < len(inventory.scans):
        log.warning("%d scans without a label are left out of the split.", len(inventory.scans) - len(scans))
    return scans, classes


def _folder_names(sites: int, with_test: bool) -> dict[int, str]:
    digits = len(str(sites))
    names = {site: f"site-{site + 1:0{digits}}" for site in range(sites)}
    if with_test:
        names[TEST] = "test"
    return names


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
    labels: str | PathLike[str] | None = None,
    reading: str | PathLike[str] | None = None,
    labelled_share: float = 1.0,
    cases: int | None = None,
    own_looks: bool = False,
) -> dict[str, SplitFolder]:
    """Copy a data folder's labelled scans into sites and a test set, and make some sites' labels wrong.

    A patient's scans, and scans with identical pixels, stay in one place. A volume or eye with one label keeps one,
    which is right or wrong as a whole. The true labels go into `truth.csv`.

    Args:
        data: The data folder, which is only read.
        out: The new federation folder.
        sites: How many sites.
        alpha: The concentration of the class-wise Dirichlet split. The smaller, the more the sites' class mixes differ.
        noisy_share: The share of the sites that get wrong labels.
        noise: Which labels change, and to what. `docs/how-to/researcher/splitting.md` describes each kind.
        rate: The share of each class's labels that change at a noisy site.
        test_share: The share of the scans that goes to the test set, with right labels.
        seed: Decides the split and the noise. The split does not depend on `noise` or `rate`.
        transitions: The mistakes allowed, from a class to one or more classes. Under `look-alike` they go both ways.
        labels: The label table, if it is not `labels.csv` in the folder.
        reading: A YAML file of reading options. The new folders need none to be read the same way.
        labelled_share: The share of the sites' patients whose scans keep their labels.
        cases: Assemble the scans into eyes of about this many slices, with one diagnosis each. The shares of the
            test set and of wrong labels then count those cases.
        own_looks: Redraw each site's scans as another scanner or export would. Each test patient gets one site's look.
    """
    source = Path(data)
    target = Path(out)
    shares = {"noisy_share": noisy_share, "rate": rate, "test_share": test_share, "labelled_share": labelled_share}
    _check_arguments(sites, alpha, noise, cases, **shares)
    require_new(target)
    require_outside(target, source)
    options = given_reading(reading, labels)
    inventory = take_inventory(source, Cache(user_cache()), reading=options)
    warn_of_problems(inventory)
    scans, classes = _labelled_scans(inventory, source)
    true = np.array([classes.index(scan.label or "") for scan in scans])
    groups = patient_groups(scans)

    if noise == "look-alike" and transitions is None:
        from octfl.experiments.split.likeness import class_scores, look_alike_pairs  # they import PyTorch

        transitions = look_alike_pairs(class_scores(inventory.folder, scans, true, groups), true, groups, classes)
    allowed = allowed_mistakes(noise, classes, transitions)
    likeness = None
    if noise == "hardest":
        from octfl.experiments.split.likeness import class_scores

        likeness = class_scores(inventory.folder, scans, true, groups)
    if cases:  # from here on, each entry of an array is a case's
        slices, true, groups = assemble(scans, classes, cases, sites, stream(seed, "cases"))
        if likeness is not None:
            likeness = np.stack([likeness[numbers].mean(axis=0) for numbers in slices])
        case_of = np.arange(len(true))
        sizes = np.array([len(numbers) for numbers in slices])
    else:
        case_of = case_numbers(scans)
        sizes = np.ones(len(true))
    _, first_of_case = np.unique(case_of, return_index=True)
    parts = partition(
        true,
        groups,
        sites=sites,
        alpha=alpha,
        noisy_share=noisy_share,
        test_share=test_share,
        rng=stream(seed, "split"),
    )

    given = true.copy()
    for site in parts.noisy:
        here = first_of_case[parts.place[first_of_case] == site]
        rng = stream(seed, "noise", site)
        if likeness is not None:
            given[here] = hardest_first(true[here], likeness[here], allowed, rate)
        elif noise == "patient":
            given[here] = by_patient(true[here], groups[here], allowed, rate, rng)
        else:
            given[here] = at_random(true[here], allowed, rate, rng)
    given = given[first_of_case][case_of]  # a real case has one label, so its mistake is made once
    labelled = keep_labels(given, groups, parts.place, labelled_share, stream(seed, "labelled"))
    require_runnable(classes, given, labelled, parts.place, sizes)

    rng = stream(seed, "looks")
    look_of_site = dict(enumerate(site_looks(sites, rng))) if own_looks else {}
    looks = {
        scans[number].pixel_hash: look_of_site[site]
        for i, site in enumerate(scanning_sites(parts.place, groups, sites, rng).tolist())
        for number in (slices[i] if cases else [i])
        if own_looks
    }

    options = reading_for(inventory.folder, options)
    report = {}
    truth = []
    with new_folder(target) as folder:
        for site, name in _folder_names(sites, with_test=test_share > 0).items():
            here = np.flatnonzero(parts.place == site)
            recorded = {i: classes[given[i]] if labelled[i] else None for i in here}
            if cases:
                eyes = [(f"eye-{i + 1}", [scans[k] for k in slices[i]], recorded[i]) for i in here]
                copies = write_case_folder(folder / name, inventory, eyes, options, looks)
            else:
                chosen = [(scans[i], recorded[i]) for i in here]
                copies = [[copy] for copy in write_site_folder(folder / name, inventory, chosen, options, looks)]
            if site != TEST:
                for i, written in zip(here, copies, strict=True):
                    truth += [(name, file, frame, classes[true[i]]) for file, frame in written]
            counts = np.bincount(true[here], minlength=len(classes)).tolist()
            report[name] = SplitFolder(
                classes=dict(zip(classes, counts, strict=True)),
                wrong=int(((given != true) & labelled)[here].sum()),
                unlabelled=int((~labelled)[here].sum()),
                look=look_of_site[site].name if site in look_of_site else None,
            )
        write_truth(folder, truth)
    return report
