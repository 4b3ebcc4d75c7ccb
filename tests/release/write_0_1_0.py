"""Writes `0.1.0.tar.xz` with that release's code. The archive is a record: a failing test is no reason to rewrite it.

mkdir RELEASE && git archive 52bf350 | tar -x -C RELEASE
PYTHONPATH=RELEASE python tests/release/write_0_1_0.py
"""

import json
import os
import shutil
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

# The release's modules, which lie elsewhere in the working tree.
# isort: off
import octfl
from octfl.data.phantoms import write_phantoms
from octfl.federation.local import LocalLink
from octfl.federation.protocol import Request
from octfl.federation.records import decode
from octfl.models.weights import build, weights_of
from tests.support import run_over_network

HERE = Path(__file__).absolute().parent
RELEASE = Path(octfl.__file__).parent.parent
FOLDER = "/fixtures"  # stands for the folder in stored paths
TINY = {"image_size": 32, "batch_size": 8, "device": "cpu", "threads": 1}
THIN = TINY | {"backbone": "squeezenet1_1", "weights": "squeezenet1_1.safetensors"}
TRAINED = TINY | {"weights": "resnet18-lite.safetensors"}
BY = {"by": "A. Tester", "reason": "A test."}


class Killed(BaseException):
    pass


def write_federation():
    """Three sites and a test set of phantoms, which are small and have few grey levels so that they compress."""
    write_phantoms(Path("phantoms/all"), per_class=28, seed=0, classes=("CNV", "DME", "NORMAL"))
    for path in Path("phantoms").rglob("*.png"):
        Image.fromarray(np.array(Image.open(path).resize((128, 96), Image.Resampling.BOX)) & 0xF0).save(path)
    octfl.split_data("phantoms/all", out="fed", sites=3, alpha=1000, noisy_share=1 / 3, rate=0.5, test_share=0.1)


def write_thin_weights(backbone, width=12):
    """Random weights with all but the first channels zero. Those get no gradient, so trained copies compress too."""
    weights = weights_of(build(backbone, 3))
    for array in (array for name, array in weights.items() if array.ndim and not name.endswith("running_var")):
        array[width:] = 0
        if array.ndim > 1:
            array[:, width:] = 0
    save_file(weights, f"{backbone}.safetensors")


def train_thin_weights():
    """Teach the ResNet the right labels, so that short runs from it relabel scans and tell the classes apart."""
    octfl.simulate("phantoms", out="taught", method="fedavg", engine="local", rounds=1, local_epochs=10, **TRAINED)
    shutil.move("taught/model/model.safetensors", TRAINED["weights"])
    for folder in ("taught", "phantoms"):
        shutil.rmtree(folder)


def simulate(out, method, **settings):
    return octfl.simulate("fed", out=out, method=method, engine="local", **settings)


def kill(out, method, moment, **settings):
    """Stop a run when the sites have done the step at `moment`, before the coordinator hears of it."""
    exchange = LocalLink.exchange

    def dying(link, messages, deadline):
        answers, request = exchange(link, messages, deadline), decode(next(iter(messages.values())), Request)
        if (request.round, request.step) == moment:
            raise Killed
        return answers

    with patch.object(LocalLink, "exchange", dying), suppress(Killed):
        simulate(out, method, **settings)
    assert not Path(out, "summary.json").exists()


def findings(state, action):
    return [entry for entry in octfl.audit_entries(state) if entry["action"] == action]


def write_runs():
    finished = simulate("finished", "concord", rounds=2, **TRAINED)
    (noisy,) = (name for name, site in finished["sites"].items() if site["flagged"])
    edits = findings(applied := f"finished/sites/{noisy}", "edit")
    octfl.decide(applied, edits[0]["scan"], "keep", **BY)
    octfl.revert_edits(applied, scan=edits[1]["scan"], **BY)

    run_over_network(Path("fed"), Path("reviewed").absolute(), "label-check", site={"all": {"label_edits": "review"}})
    first, second, third, fourth, fifth, *_ = findings(state := f"reviewed/sites/{noisy}", "propose")
    octfl.decide(state, first["scan"], "accept", label=first["new"], **BY)
    octfl.decide(state, second["scan"], "keep", **BY)
    (other,) = {"CNV", "DME", "NORMAL"} - {third["old"], third["new"]}
    octfl.decide(state, third["scan"], "relabel", label=other, **BY)
    octfl.decide(state, fourth["scan"], "exclude", **BY)
    octfl.decide(state, fifth["scan"], "keep", **BY)
    octfl.decide(state, fifth["scan"], "undo", **BY)

    trusted = sorted(finished["sites"].keys() - {noisy})
    sir = {"rounds": 3, "stage1_epochs": 1, "identify": "spectral", "trusted_sites": trusted}
    kill("killed", "oct-fedsir", (3, "train_distilling"), **TRAINED, **sir)
    assert findings(f"killed/sites/{noisy}", "edit")
    kill("killed-after-check", "concord", (1, "train"), rounds=1, **THIN)
    kill("killed-in-check", "label-check", (0, "apply_ruling"), device="cpu", threads=1)
    for method in ("fedgrc", "cafedcl"):  # each has a head of its own
        simulate(method, method, rounds=1, **TRAINED)
        shutil.move(f"{method}/model", f"model-{method}")
        shutil.rmtree(method)
    return noisy


def write_kits(noisy):
    """The kits' configuration, without keys, certificates or scripts."""
    kits = octfl.provision(RELEASE / "site_templates/project.yml", out="kits")
    octfl.init_site(kits["hospital-a"], data=f"fed/{noisy}")
    for name in ("localhost", "hospital-a"):
        for pattern in ("startup/fed_*.json", "local/*.yaml", "local/resources.*", "local/authorization.*"):
            for path in kits[name].glob(pattern):
                (copy := "kit" / path.relative_to("kits")).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    shutil.rmtree("kits")


def write_answers(noisy):
    """What the release itself reads from the fixtures."""
    answers = {"noisy": noisy, "states": {}, "predictions": {}}
    for state in sorted(Path().glob(f"*/sites/{noisy}")):
        answers["states"][state.parts[0]] = {
            "verified": asdict(octfl.verify_audit(state, heads=heads(state.parts[0]))),
            "labels": [asdict(row) for row in octfl.export_labels(state)],
            "entries": list(octfl.audit_entries(state)),
        }
    for model in ("finished", "model-fedgrc", "model-cafedcl"):
        rows = octfl.predict(model, "fed/test", device="cpu").rows
        answers["predictions"][model] = [[r.file, r.frame, r.label, r.probabilities] for r in rows]
        assert len({row.label for row in rows}) > 1, model
    Path("answers.json").write_text(json.dumps(answers))


def heads(run):
    return path if (path := Path(run, "audit-heads.jsonl")).stat().st_size else None


def pack(scratch):
    """Leave out what is written afresh, and TensorBoard's files, which name the machine."""
    files = (path for path in Path().rglob("*") if path.is_file())
    with tarfile.open(HERE / "0.1.0.tar.xz", "w:xz", preset=6) as archive:
        for path in sorted(files, key=lambda path: (path.name, path)):
            if path.name == "report.html" or "tfevents" in path.name or path.name.endswith("lock"):
                continue
            if path.name in ("data.json", "site.yaml"):
                path.write_text(path.read_text().replace(str(Path.cwd()), FOLDER))
            assert not any(str(text).encode() in path.read_bytes() for text in (scratch, RELEASE, "PRIVATE KEY")), path
            entry = tarfile.TarInfo(path.as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)


def main(scratch):
    os.environ["OCTFL_CACHE"] = str(scratch / "cache")
    (scratch / "fixtures").mkdir()
    os.chdir(scratch / "fixtures")
    write_federation()
    for backbone in ("resnet18-lite", "squeezenet1_1"):
        write_thin_weights(backbone)
    train_thin_weights()
    noisy = write_runs()
    octfl.export_job(out="job", method="fedavg", rounds=1, holdback=0.2, **THIN | {"weights": "none"})
    for name in ("label-check", "concord", "oct-fedsir"):
        shutil.copytree(RELEASE / "jobs" / name, f"job-{name}")
    write_kits(noisy)
    write_answers(noisy)
    pack(scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
