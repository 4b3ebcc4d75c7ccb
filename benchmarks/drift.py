"""How often `octfl drift` raises an alarm on 50 new scans: of the same source, of another, or drawn in another look."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch

import octfl
from benchmarks.support.features import features_of, scans_of
from benchmarks.support.results import Case, Row, print_table
from octfl.data.cases import patient_groups
from octfl.data.readers import loaded_frames
from octfl.experiments.split.looks import LOOKS
from octfl.inference.drift import Sample, compare
from octfl.models.saved import SavedModel, load_model

SEEDS = (4,)
DRAWS = 100
NEW_SCANS = 50
EARLIER_SCANS = 200
_SCANS_IN_A_LOOK = 150
_PAIRS = [
    *((name, name) for name in ("octdl", "kermany-train", "kermany")),
    ("site-1", "test"),
    ("octdl", "kermany-train"),
    ("kermany-train", "octdl"),
]


def cases(seeds: Sequence[int]) -> Iterator[Case]:
    for seed, (earlier, new) in product(seeds, _PAIRS):
        yield {"earlier": earlier, "new": new, "look": None, "seed": seed}
    for seed, look in product(seeds, LOOKS):
        yield {"earlier": "kermany", "new": "kermany", "look": look.name, "seed": seed}


def _model(data: Path, work: Path, seed: int) -> SavedModel:
    """A model of `concord-fast` on `kermany-train`, which the cases share. It trains on `site-1`, and not on `test`."""
    run = work / f"drift-model-{seed}"
    if not (run / "model").exists():
        octfl.split_data(
            data / "kermany-train",
            out=run.with_suffix(".fed"),
            sites=2,
            alpha=100,
            test_share=0.3,
            noisy_share=0,
            seed=seed,
        )
        octfl.simulate(run.with_suffix(".fed"), out=run, method="concord-fast", engine="local")
    return load_model(run)


def sample_of(saved: SavedModel, features: np.ndarray, patients: np.ndarray) -> Sample:
    """What `drift` would make of scans that have these features."""
    with torch.inference_mode():
        probabilities = saved.network.head(torch.from_numpy(features).float()).softmax(dim=1).numpy()
    return Sample(features, probabilities, patients)


def _drawn(sample: Sample, scans: int, without: np.ndarray, rng: np.random.Generator) -> Sample:
    """The scans of random patients, until there are enough."""
    order = np.argsort(rng.permutation(sample.patients.max() + 1)[sample.patients], kind="stable")
    chosen = order[~np.isin(sample.patients[order], without)][:scans]
    return Sample(sample.features[chosen], sample.probabilities[chosen], sample.patients[chosen])


def alarms(saved: SavedModel, earlier: Sample, new: Sample, seed: int) -> Row:
    """Compare many draws, which share no patient."""
    rng = np.random.default_rng(seed)
    found = []
    for _ in range(DRAWS):
        batch = _drawn(new, NEW_SCANS, np.empty(0), rng)
        reference = _drawn(earlier, EARLIER_SCANS, batch.patients, rng)
        found.append(compare(reference, batch, saved.classes, saved.network.head.unsure_threshold()))
    scores = [result["score"] for result in found]
    return {"alarms": sum(result["shifted"] for result in found), "lowest": min(scores), "highest": max(scores)}


def measure(case: Case, data: Path, scratch: Path) -> Row:
    saved = _model(data, scratch.parent, case["seed"])
    samples = []
    for name in (case["earlier"], case["new"]):
        folder = (saved.folder.parent.with_suffix(".fed") if name in ("site-1", "test") else data) / name
        scans = scans_of(folder)
        samples.append(sample_of(saved, features_of(folder, scans), patient_groups(scans)))
    earlier, new = samples
    if case["look"]:
        look = next(look for look in LOOKS if look.name == case["look"])
        chosen = np.sort(np.random.default_rng(case["seed"]).permutation(len(scans))[:_SCANS_IN_A_LOOK])
        for number in chosen:
            frame = next(iter(loaded_frames(folder, scans[number].file, None, 1)))
            look.draw(frame.scaled(), scans[number].pixel_hash).save(scratch / f"{number:05}.png", compress_level=1)
        new = sample_of(saved, features_of(scratch, scans_of(scratch)), new.patients[chosen])
    return alarms(saved, earlier, new, case["seed"])


def report(rows: list[Row]) -> None:
    lines = [[*row["case"].values(), row["alarms"], f"{row['lowest']:.3f} to {row['highest']:.3f}"] for row in rows]
    print_table(["earlier", "new", "look", "seed", f"alarms in {DRAWS}", "score"], lines)
