import hashlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid

from octfl.data.cache.store import user_cache
from octfl.federation.client.inventory import listing_classes
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig
from octfl.federation.layout import sharing_one_machine, site_folders
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.methods import find_method, find_settings
from octfl.methods.configuration import configure
from octfl.runs.runner import finish_run
from octfl.storage.files import save_csv

ROOT = Path(__file__).parent.parent
OCTFL = str(Path(sys.executable).with_name("octfl"))
TINY = {"image_size": 32, "batch_size": 16, "device": "cpu", "threads": 1}


def tiny(method):
    """Those of the settings `TINY` that the method has."""
    return {name: value for name, value in TINY.items() if name in find_settings(method).model_fields}


def plain_start(method):
    """The settings under which a method that trains begins with round 1, and not with a ridge fit."""
    if method in ("concord", "oct-fedsir"):
        return {}
    plain = {"closed_form_head": False, "identify": "published"}
    return {name: value for name, value in plain.items() if name in find_settings(method).model_fields}


def picture(seed=0, shape=(24, 32)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save_pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(list(name.encode()))).save(folder / name, "PNG")


def lay_out(phantoms, folder, sites):
    """A federation with the given numbers of phantoms, by site and class. Each shows a patient of its own."""
    unused = {kind.name: iter(sorted(kind.iterdir())) for kind in phantoms.iterdir()}
    for site, counts in sites.items():
        for kind, count in counts.items():
            (folder / site / kind).mkdir(parents=True)
            for _ in range(count):
                path = next(unused[kind])
                shutil.copy(path, folder / site / kind / f"{'s'.join(path.stem.rsplit('-', 1))}-1.png")
    return folder


def dicom(pixels, bits=8, photometric="MONOCHROME2", **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.OphthalmicTomographyImageStorage
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(tags)
    return dataset


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fingerprint(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


class Network:
    """Carries messages to real site runtimes. `fault(site, message, deliver)` may lose or change an answer."""

    def __init__(self, configs, fault):
        self.runtimes = {name: SiteRuntime(name, config, find_method) for name, config in configs.items()}
        self.fault = fault or (lambda site, message, deliver: deliver(message))

    def sites(self):
        return list(self.runtimes)

    def exchange(self, messages, deadline):
        answers = {site: self.fault(site, message, self.runtimes[site].handle) for site, message in messages.items()}
        return {site: answer for site, answer in answers.items() if answer is not None}


def run_over_network(federation, out, method, *, fault=None, site=None, states=None, **settings):
    """Start or resume a run over `Network`. `site` changes fields of site.yaml, by site or for "all" of them."""
    name, chosen = configure(method, None, tiny(method) | plain_start(method) | settings)
    configs = sharing_one_machine(site_folders(federation), states or out / "sites", user_cache(), 1)
    for s, config in configs.items():
        changes = (site or {}).get(s, (site or {}).get("all", {}))
        config = config.model_copy(update=changes)
        configs[s] = config if "classes" in changes else listing_classes(config)
    if not (out / CHECKPOINT).exists():
        Checkpoint.begin(out, out.name, name, chosen)
    finish_run(out, name, chosen, Network(configs, fault), CoordinatorConfig(runs=out.parent), "local")
    return json.loads((out / "summary.json").read_text())


def without_labels(folder, keep=0):
    """Give a site a table with labels for only the first `keep` files of each class. Returns the other files."""
    files = {kind.name: [f"{kind.name}/{path.name}" for path in sorted(kind.iterdir())] for kind in folder.glob("*/")}
    rows = [(file, kind * (i < keep)) for kind, names in files.items() for i, file in enumerate(names)]
    save_csv(folder / "labels.csv", [("file", "label"), *rows])
    return [file for file, label in rows if not label]
