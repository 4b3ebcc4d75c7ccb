"""Writes a site's state after a run with `holdback`, and whom the release held back, into `held-back.tar.xz`.

Run it once with each release's code on PYTHONPATH: `python write_held_back.py FOLDER/VERSION`. Then pack FOLDER.
"""

import json
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
from PIL import Image


def write_site(folder, patients):
    """Two pictures for each patient, whose paths are in another order than their numbers. Every fifth has no id."""
    rows = ["file,label,patient"]
    for patient in patients:
        for number in range(2):
            label = "CNV" if patient % 2 else "NORMAL"
            file = f"{'bA'[patient % 3 > 0]}/{patient}_{number}.png"
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            pixels = np.random.default_rng([patient, number]).integers(0, 256, (24, 32), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / file)
            rows.append(f"{file},{label},{f'P{patient}' if patient % 5 else ''}")
    (folder / "labels.csv").write_text("\n".join(rows))


def main(out, scratch):
    import octfl
    from octfl.federation import evaluation

    held_back = {}
    draw = evaluation.hold_back

    def spy(frame, event, mask):
        if event == "return" and frame.f_code is draw.__code__:
            files = [scan.file for scan, held in zip(frame.f_locals["scans"], mask, strict=True) if held]
            held_back[frame.f_locals["site"]] = files

    write_site(scratch / "fed/a", range(20))
    write_site(scratch / "fed/b", range(100, 120))
    threading.setprofile(spy)
    settings = {"rounds": 1, "holdback": 0.3, "seed": 3, "weights": "none", "image_size": 32}
    octfl.simulate(scratch / "fed", out=scratch / "run", method="fedavg", engine="local", **settings)
    shutil.copytree(
        scratch / "run/sites/a", out / "a", ignore=shutil.ignore_patterns("*.safetensors", "data.json", "*lock")
    )
    (out / "held-back.json").write_text(json.dumps(held_back["a"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
