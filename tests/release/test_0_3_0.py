"""What 0.3.0 stored under defaults that have since changed."""

import shutil
from pathlib import Path

import pytest

import octfl
from octfl.experiments.grid.file import read_grid
from octfl.experiments.grid.folder import GridFolder
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.methods.configuration import configure
from tests.support import lines

RESULTS = Path(__file__).with_name("0.3.0-grid-results.jsonl")


def test_a_grid_goes_on_with_its_margin_and_without_the_confidence(tmp_path):
    shutil.copy(RESULTS, tmp_path / "results.jsonl")

    rows = octfl.bench("frozen-trunk", out=tmp_path, dry_run=True).rows
    cells = read_grid("frozen-trunk", {}, GridFolder(tmp_path).pinned_settings()).cells

    assert sorted(row["method"] for row in rows if row["status"] == "done") == ["fedavg", "oct-fedsir"]
    further = [cell.settings for cell in cells if cell.name == "oct-fedsir"]
    assert {(each.identify, each.relabel_margin, each.reference_confidence) for each in further} == {
        ("published", 0.2, None)
    }


@pytest.mark.parametrize("margin", [0.2, 0])
def test_a_stored_run_relabels_as_it_did_and_says_how_to_resume_it_with_a_new_job(margin):
    (stored,) = (line["settings"] for line in lines(RESULTS) if line["method"] == "oct-fedsir")
    stored |= {"relabel_margin": margin}
    first_round = RoundRecord.model_construct()
    checkpoint = Checkpoint(run="run", method="oct-fedsir", settings=stored, history=[first_round])

    _, settings = configure("oct-fedsir", None, {}, stored)
    _, exported_anew = configure("oct-fedsir", None, {"relabel_margin": None}, stored)

    resumed = checkpoint.continued_with("oct-fedsir", settings)
    assert resumed.model_dump(mode="json") == stored | {"reference_confidence": None}
    with pytest.raises(octfl.InputError, match=f"Use relabel_margin={float(margin)}, reference_confidence=null,"):
        checkpoint.continued_with("oct-fedsir", exported_anew)
