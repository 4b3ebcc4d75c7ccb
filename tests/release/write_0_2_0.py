"""Writes `0.2.0.tar.xz` with that release's code. The archive is a record: a failing test is no reason to rewrite it.

    mkdir RELEASE && git archive f20f723 | tar -x -C RELEASE
    PYTHONPATH=RELEASE python tests/release/write_0_2_0.py

It uses the phantoms and the thin weights of `0.1.0.tar.xz`, and is unpacked beside them.
`0.2.0-resumed-in-float32.json` has the `predictions` after the release resumed `masked-killed` on a CPU without bf16.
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
import yaml
from safetensors.numpy import load_file, save_file

# The release's modules, some of which lie elsewhere in the working tree.
# isort: off
import octfl
from octfl.audit import decisions
from octfl.federation.local import LocalLink
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.flare.jobs import read_job
from octfl.methods.configuration import configure
from octfl.models import sources
from octfl.models.saved import model_hash

HERE = Path(__file__).absolute().parent
RELEASE = Path(octfl.__file__).parent.parent
OUT = Path("0.2.0")
THIN = "resnet18-lite.safetensors"
CHECK = {"check_weights": THIN, "device": "cpu", "threads": 1}
MASKED = CHECK | {"secure_aggregation": True, "min_sites": 3}
TRAINING = {"weights": THIN, "image_size": 32, "batch_size": 8, "rounds": 2}
PRIVATE = {"epsilon": 8, "classes": ["CNV", "DME", "NORMAL"]}
CONFIGS = {
    "fast": {"method": "concord-fast", "min_confidence": 0.9, "rounds": 5, "min_evidence_per_scan": 0.1},
    "named-weights": {"method": "label-check", "check_weights": "own"},
    "private": {"method": "concord-fast", **PRIVATE},
    "concord": {"method": "concord", "rounds": 3},
    "random-weights": {"method": "concord", "weights": "none"},
    "spectral": {"method": "oct-fedsir", "identify": "spectral"},
    "confirmed": {"method": "fedsir", "identify": "confirmed"},
    "ranked": {"method": "oct-fedsir", "principal_rank": 4},
    "fedned": {"method": "fedned"},
}


class Killed(BaseException):
    pass


def simulate(out, method, **settings):
    return octfl.simulate("fed", out=OUT / out, method=method, engine="local", **settings)


def kill(out, method, moment, times=1, **settings):
    """Stop a run when the sites have done the step at `moment` so many times, before the coordinator hears of it."""
    exchange = LocalLink.exchange
    seen = []

    def dying(link, messages, deadline):
        answers = exchange(link, messages, deadline)
        request = decode(next(iter(messages.values())), Request)
        seen.append((request.round, request.step))
        if seen.count(moment) == times:
            raise Killed
        return answers

    with patch.object(LocalLink, "exchange", dying), suppress(Killed):
        simulate(out, method, **settings)
    assert not (OUT / out / "summary.json").exists(), seen


def predictions(model):
    rows = octfl.predict(model, "fed/test", device="cpu").rows
    return [[row.file, row.frame, row.label, row.probabilities] for row in rows]


def thin_head(model):
    """Keep only the diagonal of the head's largest matrix, which marks unfamiliar scans and changes no probability."""
    weights = load_file(model / "model.safetensors")
    weights["head.inverse"] = np.diag(np.diag(weights["head.inverse"]))
    save_file(weights, model / "model.safetensors")
    description = json.loads((model / "model.json").read_text()) | {"sha256": model_hash(weights)}
    (model / "model.json").write_text(json.dumps(description, indent=2))


def write_runs(scratch):
    """Returns each model's predictions; for the killed masked run, those of a copy that the release finished."""
    simulate("fast", "concord-fast", device="cpu", threads=1)
    simulate("private", "concord-fast", **MASKED, **PRIVATE)
    kill("masked-killed", "concord", (2, "train"), **MASKED, **TRAINING)
    kill(
        "masked-killed-in-check",
        "concord-fast",
        (0, "fit_noise_models"),
        **MASKED | {"check_weights": "imagenet", "check_backbone": "dinov2-small"},
    )
    kill("private-killed", "concord-fast", (0, "sum_gradients"), times=2, **MASKED, **PRIVATE)
    finished = shutil.copytree(OUT / "masked-killed", scratch / "finished")
    octfl.simulate("fed", out=finished, engine="local", resume=True)
    for state in (OUT / "private/sites").iterdir():  # its noised replies do not compress
        shutil.rmtree(state)
    for run in ("fast", "private"):
        (OUT / run / "checkpoint.safetensors").unlink()
    found = {run: predictions(OUT / run) for run in ("fast", "private")}
    return found | {"masked-killed": predictions(finished)}


def write_graded_state(noisy):
    """A site with accounts, two graders' grades of two scans, and a withdrawn patient."""
    state = shutil.copytree(OUT / "fast/sites" / noisy, OUT / "graded")
    for name, role in {"Ada": "grader", "Ben": "grader", "Cy": "adjudicator"}.items():
        octfl.add_reviewer(state, name, password=f"password of {name}", role=role)
    octfl.required_graders(state, 2)
    agreed, disputed, *_, withdrawn = [row.file for row in octfl.export_labels(state)]
    as_given = decisions.ReviewerDecision

    def blind(*arguments):
        return as_given(*arguments, blind=True, role="grader")

    grades = [(agreed, "Ada", "DME"), (agreed, "Ben", "DME"), (disputed, "Ada", "DME"), (disputed, "Ben", "NORMAL")]
    with patch.object(decisions, "ReviewerDecision", blind):
        for file, grader, label in grades:
            octfl.decide(state, file, "relabel", label=label, by=grader, reason="A grade.")
    return state, withdrawn


def write_settings():
    """Jobs and --config files. Returns the settings that the release reads from each."""
    found = {}
    for name, content in CONFIGS.items():
        path = OUT / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"format": 1, **content}))
        found[path.name] = configure(None, path, {})[1].model_dump()
    octfl.export_job(out=OUT / "job-private", method="concord-fast", **PRIVATE)
    for name in ("concord-fast", "concord", "oct-fedsir", "fedned", "paper-kermany"):
        shutil.copytree(RELEASE / "jobs" / name, OUT / f"job-{name}")
    for job in [*OUT.glob("job-*"), *Path().glob("job-*")]:
        found[str(job)] = read_job(job / "app")[1].model_dump()
    return found


def blank_published_weights(path):
    """Write zeros over the tensors that are DINOv2's published ones. Returns their names by their offsets."""
    published = sources.download(sources.DINOV2_SMALL, "")
    names = {tensor.numpy().tobytes(): name for name, tensor in published.items()}
    content = bytearray(path.read_bytes())
    data_start = 8 + int.from_bytes(content[:8], "little")
    places = {}
    for tensor in json.loads(content[8:data_start]).values():
        start, end = (data_start + offset for offset in tensor.get("data_offsets", (0, 0)))
        third = (end - start) // 3  # attention's query, key and value are published apart
        for first, last in [(start, end), (start, start + third), (start + third, end - third), (end - third, end)]:
            name = names.get(bytes(content[first:last]))
            if name:
                places[first] = name
                content[first:last] = bytes(last - first)
    path.write_bytes(content)
    return places


def pack(scratch):
    """Leave out what is written afresh, and TensorBoard's files, which name the machine."""
    files = (path for path in OUT.rglob("*") if path.is_file())
    with tarfile.open(HERE / "0.2.0.tar.xz", "w:xz", preset=6) as archive:
        for path in sorted(files, key=lambda path: (path.name, path)):
            if path.name == "report.html" or "tfevents" in path.name or path.name.endswith("lock"):
                continue
            if path.name == "data.json":
                path.write_text(path.read_text().replace(str(Path.cwd()), "/fixtures"))
            assert not any(str(text).encode() in path.read_bytes() for text in (scratch, RELEASE)), path
            entry = tarfile.TarInfo(path.as_posix())
            entry.size = path.stat().st_size
            with path.open("rb") as content:
                archive.addfile(entry, content)


def finish(scratch, answers):
    noisy = json.loads(Path("answers.json").read_text())["noisy"]
    state, file = write_graded_state(noisy)
    patient = Path(file).stem.split("-")[1]
    octfl.withdraw_patient(state, patient=patient, by="A. Tester")
    answers["graded"] = {
        "withdrawn": file,
        "verified": asdict(octfl.verify_audit(state)),
        "labels": [asdict(row) for row in octfl.export_labels(state)],
        "entries": list(octfl.audit_entries(state)),
    }
    copy = shutil.copytree(OUT / "masked-killed-in-check", scratch / "checked")
    sites = octfl.simulate("fed", out=copy, engine="local", resume=True)["sites"]
    answers["checked"] = {name: {"flagged": site["flagged"], "edits": site["edits"]} for name, site in sites.items()}
    answers["settings"] = write_settings()
    for run in ("fast", "private"):
        thin_head(OUT / run / "model")
        assert predictions(OUT / run) == answers["predictions"][run]
    answers["blanked"] = blank_published_weights(OUT / "fast/model/model.safetensors")
    (OUT / "answers.json").write_text(json.dumps(answers))
    pack(scratch)


def main(scratch):
    with tarfile.open(HERE / "0.1.0.tar.xz") as archive:
        archive.extractall(scratch / "fixtures", filter="data")
    os.chdir(scratch / "fixtures")
    os.environ["OCTFL_CACHE"] = str(scratch / "fixtures/cache")
    finish(scratch, {"predictions": write_runs(scratch)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
