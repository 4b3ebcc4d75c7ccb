"""What 0.3.0 stored under defaults that have since changed."""

import shutil
from pathlib import Path

import octfl
from octfl.experiments.grid.file import read_grid
from octfl.experiments.grid.folder import GridFolder
from octfl.methods.configuration import configure
from tests.support import lines

RESULTS = Path(__file__).with_name("0.3.0-grid-results.jsonl")


def test_a_grid_goes_on_with_its_margin_and_without_the_confidence(tmp_path):
    shutil.copy(RESULTS, tmp_path / "results.jsonl")

    rows = octfl.bench("frozen-trunk", out=tmp_path, dry_run=True).rows
    cells = read_grid("frozen-trunk", {}, GridFolder(tmp_path).pinned_settings()).cells

    assert sorted(row["method"] for row in rows if row["status"] == "done") == ["fedavg", "oct-fedsir"]
    further = [cell.settings for cell in cells if cell.name == "oct-fedsir"]
    assert {(each.identify, each.relabel_margin, each.relabel_confidence) for each in further} == {
        ("published", 0.2, None)
    }


def test_the_settings_of_a_job_or_run_relabel_as_they_did():
    (stored,) = (line["settings"] for line in lines(RESULTS) if line["method"] == "oct-fedsir")

    _, settings = configure("oct-fedsir", None, {}, stored)

    assert settings.model_dump(mode="json") == stored | {"relabel_confidence": None}
