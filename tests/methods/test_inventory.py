import json

import pytest

import octfl
from octfl.data.devices import DEVICES, device_number
from octfl.storage.files import save_csv
from tests.support import TINY, dicom, lay_out, picture

pytestmark = pytest.mark.usefixtures("tiny_network")


@pytest.fixture(scope="module")
def hospitals(phantoms, tmp_path_factory):
    """Four vocabularies: folders, a table with eyes and a rare class, DICOM, and a hospital with only a test set."""
    counts = {"CNV": 6, "DRUSEN": 6, "NORMAL": 7}
    folder = lay_out(phantoms, tmp_path_factory.mktemp("hospitals"), {"a": counts, "b": counts, "d/test": counts})
    (folder / "d/test/NORMAL").rename(folder / "d/test/<b>x")
    words = {"CNV": "AMD", "DRUSEN": "AMD", "NORMAL": "NO"}
    files = sorted(folder.glob("b/*/*"))
    rows = [
        [path.relative_to(folder / "b"), words[path.parent.name], f"P{n // 2 if n < 12 else n}", "RL"[n % 2]]
        for n, path in enumerate(files)
    ]
    rows[-1][1] = "ERM"
    save_csv(folder / "b/labels.csv", [("file", "label", "patient", "eye"), *rows])
    for n in range(12):
        path = folder / "c" / ("Healthy" if n < 6 else "CNV") / f"{n}.dcm"
        path.parent.mkdir(parents=True, exist_ok=True)
        scan = dicom(picture(n), PatientID=f"C{n}", Manufacturer="Topcon", ManufacturerModelName="Triton ward-7")
        scan.save_as(path, enforce_file_format=True)
    return folder


@pytest.fixture(scope="module")
def run(hospitals, tmp_path_factory):
    out = tmp_path_factory.mktemp("inventory") / "run"
    octfl.simulate(hospitals, out=out, method="inventory", engine="local", keep_messages=True)
    return out


def test_each_site_is_counted_in_its_own_words(run):
    sites = json.loads((run / "summary.json").read_text())["inventory"]["sites"]

    assert sites["a"]["classes"]["NORMAL"] == {"scans": 7, "eyes": None, "patients": 7}
    assert sites["b"]["total"] == {"scans": 19, "eyes": 19, "patients": 13}
    assert sites["c"]["devices"] == {"Topcon Triton": {"scans": 12, "eyes": None, "patients": 12}}
    assert sites["d"]["held_back"] == sites["d"]["total"] == sites["a"]["total"]
    assert not any(b"ward-7" in path.read_bytes() for path in run.glob("sites/c/outbox/**/*.*"))


def test_a_small_class_is_withheld_and_cannot_be_had_by_subtraction(run):
    classes = json.loads((run / "summary.json").read_text())["inventory"]["sites"]["b"]["classes"]
    assert classes == {"AMD": None, "ERM": None, "NO": {"scans": 6, "eyes": 6, "patients": 6}}


def test_the_report_drafts_a_map_that_settles_the_names(run, hospitals, tmp_path):
    draft = {"AMD": ["CNV", "DRUSEN"], "Healthy": "NORMAL", "NO": "NORMAL"}
    page = (run / "report.html").read_text()
    assert "&lt;b&gt;x" in page
    assert "CNV or DRUSEN" in page

    again = octfl.simulate(
        hospitals, out=tmp_path / "again", method="inventory", engine="local", config=run / "class_map.yaml"
    )
    assert again["inventory"]["class_map"] == draft
    assert list(again["inventory"]["mismatches"]) == ["<b>x"]  # only a person can tell that it means NORMAL


@pytest.mark.slow
def test_an_inventory_can_lock_the_test_set_and_hides_no_earlier_run(phantoms, tmp_path):
    counts = {"CNV": 10, "NORMAL": 10}
    federation = lay_out(phantoms, tmp_path / "fed", {"a": counts, "b": counts})
    options = {"method": "inventory", "engine": "local"}
    octfl.simulate(federation, out=tmp_path / "1", holdback=0.3, **options)
    locked = octfl.export_labels(tmp_path / "1/sites/a", held_back=True)
    assert len(locked) == 6

    training = TINY | {"method": "fedavg", "engine": "local", "rounds": 1}
    trained = octfl.simulate(federation, out=tmp_path / "2", sites_from=tmp_path / "1", **training)
    assert octfl.export_labels(tmp_path / "2/sites/a", held_back=True) == locked
    assert trained["sites"]["a"]["score"]["basis"] == "held_back"

    octfl.simulate(federation, out=tmp_path / "3", sites_from=tmp_path / "2", **options)
    state = tmp_path / "3/sites/a"
    octfl.decide(state, locked[0].file, "keep", by="A", reason="seen")
    assert list(octfl.audit_entries(state))[-1]["run"] == trained["run"]


@pytest.mark.parametrize(
    ("said", "device"),
    [
        ("Carl Zeiss Meditec CIRRUS HD-OCT 5000", "Zeiss Cirrus"),
        ("Optovue RTVue-XR", "Optovue"),
        ("Dr Smith's prototype", "another device"),
        (None, "not recorded"),
    ],
)
def test_a_device_is_one_of_a_fixed_list(said, device):
    assert DEVICES[device_number(said)] == device
