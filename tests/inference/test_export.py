"""Each export runs in a process of its own that cannot import octfl."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import octfl
from tests.support import fingerprint

pytestmark = pytest.mark.slow
HEADS = ["linear", "mahalanobis", "prototypes", "ridge", "timm"]
_AS_A_COMMAND = """
import runpy, sys
sys.modules.update(dict.fromkeys({absent!r}))
sys.path.insert(0, ".")
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
_IN_MONAI = """
import json, os, runpy, sys
sys.modules["octfl"] = None
import monai.bundle, numpy, torch
from PIL import Image
scans, archive, options, *bundles = sys.argv[1:]
path = list(sys.path)
for bundle in bundles:
    os.chdir(bundle)
    sys.path[:] = path  # each bundle has a package `scripts` of its own
    sys.path_importer_cache.clear()
    for module in [module for module in sys.modules if module.partition(".")[0] == "scripts"]:
        del sys.modules[module]
    sys.argv = ["", "run", "--config_file", "configs/inference.json", "--dataset_dir", scans, "--output_dir", "results"]
    runpy.run_module("monai.bundle", run_name="__main__")

    workflow = monai.bundle.create_workflow(None, "configs/inference.json", workflow_type="infer", dataset_dir=scans)
    assert not workflow.check_properties()
    parent, name = os.path.split(bundle)
    network = monai.bundle.load(name, bundle_dir=parent, workflow_type="inference", device="cpu").eval()
    scan = numpy.asarray(Image.open(scans + "/b2.png"), "float32") / 255
    image = torch.from_numpy(workflow.preprocessing(scan))[None, None] / 255
    json.dump(network(image).softmax(dim=1)[0].tolist(), open("results/loaded.json", "w"))
    if name == "prototypes":
        monai.bundle.run(
            config_file="configs/inference.json", dataset_dir=archive, reading=options, output_dir="archive"
        )
"""


def assert_agrees(text, expected):
    wanted = io.StringIO()
    expected.write_csv(wanted)
    (header, *rows), (own_header, *own_rows) = (csv.reader(io.StringIO(t)) for t in (text, wanted.getvalue()))
    assert header == own_header
    assert [row[:3] for row in rows] == [row[:3] for row in own_rows]
    np.testing.assert_allclose(*(np.array([row[3:] for row in r], float) for r in (rows, own_rows)), atol=1e-4)


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, "-I", "-B", *arguments], cwd=cwd, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def graphs(models, tmp_path_factory):
    """Each head's export folder. The first was asked for as a file."""
    folder = tmp_path_factory.mktemp("onnx")
    names = {"linear": "it's é.onnx"}
    return {head: octfl.export_model(models[head], out=folder / names.get(head, head)).parent for head in HEADS}


@pytest.fixture(scope="module")
def bundles(models, scans, archive, tmp_path_factory):
    """Each head's bundle, after MONAI has run it."""
    folder = tmp_path_factory.mktemp("bundles")
    for head in HEADS:
        octfl.export_model(models[head], out=folder / head, format="monai-bundle")
    printed = python("-c", _IN_MONAI, scans, *archive, *(folder / head for head in HEADS), cwd=folder)
    assert "Beautiful is better" not in printed, "a class name was run as code"
    return {head: folder / head for head in HEADS}


@pytest.mark.parametrize("head", HEADS)
def test_onnx_runtime_agrees_with_predict_without_pytorch(graphs, models, scans, head):
    required = (graphs[head] / "requirements.txt").read_text().split()
    unlisted = [name for name in ("pydantic", "sklearn", "safetensors", "openpyxl", "psutil") if name not in required]
    command = _AS_A_COMMAND.format(absent=["octfl", "torch", "monai", "onnx", *unlisted])

    printed = python("-c", command, "predict.py", scans, cwd=graphs[head])

    assert_agrees(printed, octfl.predict(models[head], scans, device="cpu"))
    assert printed.splitlines()[0].endswith(",refer") == (head == "timm")
    assert {"onnxruntime", "pillow", "pydicom"} <= set(required)
    assert not {"torch", "monai", "octfl"} & set(required)


_BESIDE_OCTFL = """
import sys
sys.path[:0] = [".", sys.argv[1]]
import scripts
assert "octfl" not in sys.modules
import octfl
assert octfl.check_data(sys.argv[2]).samples == 10
scripts.OnnxModel("model.onnx").predict(sys.argv[2]).write_csv(sys.stdout)
"""


def test_an_export_and_an_installed_octfl_share_a_process(graphs, models, scans):
    printed = python("-c", _BESIDE_OCTFL, Path(octfl.__file__).parents[1], scans, cwd=graphs["prototypes"])
    assert_agrees(printed, octfl.predict(models["prototypes"], scans, device="cpu"))


def test_both_exports_read_a_hospitals_export_as_predict_does(graphs, bundles, models, archive):
    folder, options = archive
    expected = octfl.predict(models["prototypes"], folder, reading=options, device="cpu")

    command = _AS_A_COMMAND.format(absent=["octfl", "torch", "monai"])
    printed = python("-c", command, "predict.py", folder, "--reading", options, cwd=graphs["prototypes"])

    assert_agrees(printed, expected)
    assert_agrees((bundles["prototypes"] / "archive/predictions.csv").read_text(encoding="utf-8"), expected)


def test_the_graph_is_valid_and_describes_itself_without_any_path(graphs):
    path = graphs["linear"].with_name("it's é.onnx")
    graph = onnx.load(path)
    onnx.checker.check_model(graph)
    described = json.loads(next(item.value for item in graph.metadata_props if item.key == "octfl"))
    shape = [size.dim_param or size.dim_value for size in graph.graph.input[0].type.tensor_type.shape.dim]

    assert shape == ["batch", 1, 48, 48]
    assert (described["format"], described["prepare"], described["classes"][0]) == (3, "retina", "CNV")
    assert b".py" not in path.read_bytes()[:20_000]
    assert b"site-packages" not in path.read_bytes()


@pytest.mark.parametrize("head", HEADS)
def test_monai_runs_and_loads_the_bundle_in_agreement_with_predict(bundles, models, scans, head):
    expected, results = octfl.predict(models[head], scans, device="cpu"), bundles[head] / "results"
    assert_agrees((results / "predictions.csv").read_text(encoding="utf-8"), expected)
    loaded = json.loads((results / "loaded.json").read_text())
    np.testing.assert_allclose(loaded, list(expected.rows[0].probabilities.values()), atol=1e-4)


def test_a_personal_export_says_that_it_is_site_data_and_names_no_site(graphs, bundles):
    for folder, card in ((graphs["mahalanobis"], "README.md"), (bundles["mahalanobis"], "docs/README.md")):
        assert "This model is site data" in (folder / card).read_text()
        assert "uncalibrated" in (folder / card).read_text()
        assert not [file for file in fingerprint(folder) if b"st-odilia" in (folder / file).read_bytes()]
    assert "site data" not in (graphs["linear"] / "README.md").read_text()


def test_class_names_stay_text_in_the_card(graphs):
    assert r"œdème, \| \*mild\*, \$import this" in (graphs["prototypes"] / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("format", "out", "taken"),
    [
        ("onnx", "m.onnx", "m.onnx"),
        ("onnx", "m.onnx", "m-files/mine.txt"),
        ("onnx", "m", "m/mine.txt"),
        ("monai-bundle", "m", "m/mine.txt"),
    ],
)
def test_an_export_overwrites_nothing(cli, models, tmp_path, format, out, taken):
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("mine")
    before = fingerprint(tmp_path)

    result = cli("model", "export", models["linear"], "--format", format, "--out", tmp_path / out)

    assert (result.status, fingerprint(tmp_path)) == (2, before)
    assert "already exists" in result.err


def test_a_mistyped_format_and_a_missing_package_are_named(cli, models, tmp_path, monkeypatch):
    command = ("model", "export", models["linear"], "--out", tmp_path / "m")
    assert "Did you mean 'monai-bundle'?" in cli(*command, "--format", "monai_bundle").err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = cli(*command)
    assert result.status == 2
    assert "pip install 'octfl[onnx]'" in result.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("words", ["cannot be written as ONNX (no such operator)", "ONNX Runtime cannot run"])
def test_a_failed_onnx_export_says_why_and_writes_nothing(cli, models, tmp_path, monkeypatch, words):
    def export(*_, **__):
        if "written" in words:
            raise RuntimeError("A page of advice") from NotImplementedError("no such operator\nand its stack")
        return SimpleNamespace(model_proto=onnx.ModelProto())

    monkeypatch.setattr("torch.onnx.export", export)
    result = cli("model", "export", models["linear"], "--out", tmp_path / "m.onnx")
    assert (result.status, words in result.err, list(tmp_path.iterdir())) == (1, True, [])
