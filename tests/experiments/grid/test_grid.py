import csv
import shutil

import pytest
import yaml
from filelock import FileLock

import octfl
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.experiments.grid.file import read_grid
from octfl.experiments.grid.folder import Outcome
from octfl.experiments.grid.tables import cell_rows, tables
from octfl.experiments.split.truth import read_truth
from octfl.methods import method_names
from octfl.reporting.lines import read_lines, write_lines
from tests.support import ROOT, TINY, fingerprint, lines, save_pictures

pytestmark = pytest.mark.usefixtures("tiny_network")

GRID = {
    "settings": TINY | {"rounds": 2, "weights": "none", "prepare": "paper", "backbone": "resnet18"},
    "variants": {"twin": {"method": "fedavg"}},
    "methods": ["fedavg", "twin"],
    "splits": {"sites": 2, "alpha": 100, "noisy_share": 0.5, "test_share": 0.6},
    "noise": {"kind": "symmetric", "rate": 0.5},
}


def grid_file(folder, **changes):
    (folder / "grid.yaml").write_text(yaml.safe_dump(GRID | changes))
    return folder / "grid.yaml"


def results(out):
    with (out / "results.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def shards(phantoms, tmp_path_factory):
    """The three cells of `GRID`, run as two shards in folders of their own. The first keeps everything."""
    folder = tmp_path_factory.mktemp("shards")
    octfl.bench(grid_file(folder), out=folder / "a", data=phantoms, shard="1/2", keep_runs=True)
    octfl.bench(grid_file(folder), out=folder / "b", data=phantoms, shard="2/2")
    return folder


@pytest.fixture
def merged(shards, tmp_path):
    (tmp_path / "out").mkdir()
    joined = "".join((shards / shard / "results.jsonl").read_text() for shard in "ab")
    (tmp_path / "out/results.jsonl").write_text(joined + "\n", encoding="utf-8-sig", newline="\r\n")
    return tmp_path / "out"


@pytest.mark.slow
def test_shards_merge_by_joining_their_rows_and_then_need_nothing_else(shards, merged, tmp_path, cli):
    assert [row["status"] for row in results(shards / "b")] == ["waiting", "done", "waiting"]
    result = cli("bench", grid_file(tmp_path), "--out", merged, "--set", "threads=2", "--device", "cuda:7")
    assert (result.status, (merged / "cells").exists()) == (0, False)
    assert result.out == (merged / "tables.md").read_text(encoding="utf-8")
    ceiling, fedavg, twin = results(merged)
    assert (ceiling["noise"], float(ceiling["gap"])) == ("none", 0)
    assert float(twin["gap"]) == pytest.approx(float(ceiling["accuracy"]) - float(twin["accuracy"]), abs=1e-5)
    assert float(twin["seconds"]) > 0
    assert "cores" in twin["hardware"]
    assert len(list(merged.glob("plots/*.png"))) == 2

    runs = [shards / shard / row["folder"] for shard, row in zip("aba", results(merged), strict=True)]
    losses = [[line["loss"] for line in lines(run / "metrics.jsonl")] for run in runs]
    assert losses[1] == losses[2] != losses[0], "two shards give one method the same labels and initial weights"
    assert fedavg["accuracy"] == twin["accuracy"]


@pytest.mark.slow
def test_the_ceiling_has_the_same_scans_in_the_same_places(shards):
    def places(federation):
        return sorted((scan.relative_to(federation).parts[0], scan.name) for scan in federation.rglob("*.png"))

    clean, noisy = sorted((shards / "a/federations").iterdir())
    assert places(clean) == places(noisy) != []
    assert [any(f.split("/")[0] != label for (_, f, _), label in read_truth(x).items()) for x in (clean, noisy)] == [
        False,
        True,
    ]


def test_only_small_files_stay_unless_asked(shards):
    assert len(list((shards / "a").rglob("checkpoint.safetensors"))) == 2
    assert not [*(shards / "b").rglob("*.safetensors"), *(shards / "b").rglob("audit.jsonl")]
    assert not list((shards / "b/.work").rglob("*.png"))
    assert len(list((shards / "b").rglob("summary.json"))) == 1


@pytest.mark.slow
def test_an_interrupted_cell_goes_on_from_its_last_round(shards, phantoms, tmp_path):
    messages = []

    def interrupt(record):
        messages.append(record.getMessage())
        if messages[-1].startswith("Round 1"):
            raise KeyboardInterrupt
        return True

    arguments = {"out": tmp_path / "out", "data": phantoms, "shard": "2/2"}
    level = log.level
    log.setLevel("INFO")
    log.addFilter(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            octfl.bench(grid_file(tmp_path), **arguments)
        shutil.rmtree(tmp_path / "out/.work")
        row = octfl.bench(grid_file(tmp_path), **arguments).rows[1]
    finally:
        log.removeFilter(interrupt)
        log.setLevel(level)
    assert [m[:7] for m in messages if m.startswith("Round")] == ["Round 1", "Round 2"]
    resumed, whole = (lines(out / row["folder"] / "metrics.jsonl")[-1] for out in (tmp_path / "out", shards / "b"))
    assert resumed["loss"] == whole["loss"]


@pytest.mark.slow
def test_cells_without_a_result_are_recorded_and_run_again_only_on_request(merged, phantoms, tmp_path, cli):
    variants = GRID["variants"] | {
        "fedsir": {"identify": "published"},
        "wild": {"method": "fedavg", "learning_rate": 1e30},
    }
    grid = grid_file(tmp_path, methods=["fedsir", "wild", *GRID["methods"]], variants=variants, data=str(phantoms))
    assert cli("bench", grid, "--out", merged).status == 1
    rows = results(merged)
    assert [row["status"] for row in rows] == ["done", "refused", "failed", "done", "done"]
    assert "fewer than three sites" in (merged / "tables.md").read_text(encoding="utf-8")
    assert "learning_rate" in rows[2]["message"]
    assert "Cell 1" not in cli("bench", grid, "--out", merged).err
    assert "Cell 1 of 1: fedsir" in cli("bench", grid, "--out", merged, "--retry-failed", "--shard", "3/5").err


def test_a_cell_that_another_process_holds_is_left_to_it(phantoms, tmp_path):
    cell = read_grid(grid_file(tmp_path), {}).cells[0]
    (tmp_path / "out/.work").mkdir(parents=True)
    with FileLock(tmp_path / "out/.work" / f"{cell.condition}_{cell.name}.lock"):
        result = octfl.bench(grid_file(tmp_path), out=tmp_path / "out", data=phantoms, shard="1/3")
    assert {row["status"] for row in result.rows} == {"waiting"}


def test_another_grids_folder_is_refused_and_left_alone(merged, tmp_path):
    save_pictures(tmp_path / "other", "a/1.png", "b/2.png")
    before = fingerprint(merged)
    for changes, arguments, why in [
        ({}, {"rounds": 3}, "rounds=2, not 3"),
        ({"seeds": [1]}, {}, "is not in this grid"),
        ({}, {"data": tmp_path / "other"}, "other scans"),
    ]:
        with pytest.raises(InputError, match=why):
            octfl.bench(grid_file(tmp_path, **changes), out=merged, **arguments)
    with pytest.raises(InputError, match="never overwrites"):
        octfl.bench(grid_file(tmp_path), out=tmp_path / "other")
    assert fingerprint(merged) == before


def test_a_dry_run_estimates_from_finished_cells_or_a_timing(merged, phantoms, tmp_path):
    write_lines(
        merged / "results.jsonl", [row | {"seconds": 3600} for row in read_lines(merged / "results.jsonl", 3)], 3
    )
    text = octfl.bench(grid_file(tmp_path, seeds=[0, 1, 2]), out=merged, dry_run=True).text
    assert "6 of 9 cells to run.\nThat is about 6.0 h" in text
    text = octfl.bench(grid_file(tmp_path), out=tmp_path / "new", data=phantoms, dry_run=True).text
    assert "3 of 3 cells to run.\nThat is about" in text
    assert not (tmp_path / "new").exists()


def test_gaps_are_paired_by_seed(tmp_path):
    grid = read_grid(grid_file(tmp_path, seeds=[0, 1]), {})
    accuracies = [0.9, 0.7, 0.75, 0.8, 0.64]  # ceiling, fedavg and twin with seed 0, then two of them with seed 1
    outcomes = {
        cell.key: Outcome(status="done", method="", settings={}, data="", hardware="", scores={"accuracy": accuracy})
        for cell, accuracy in zip(grid.cells, accuracies, strict=False)
    }
    rows = [
        [cell.strip() for cell in line.split("|")[1:5]]
        for line in tables(grid, cell_rows(grid.cells, outcomes)).splitlines()
        if line.startswith(("| fedavg", "| twin"))
    ]
    # FedAvg's gaps are 20 and 16 points, whose deviation is 4 / √2.
    assert rows == [
        ["fedavg (ceiling)", "2", "85.0 ± 7.1", "0.0 ± 0.0"],
        ["twin", "1", "75.0", "15.0"],
        ["fedavg", "2", "67.0 ± 4.2", "18.0 ± 2.8"],
    ]


def test_blocks_share_cells_and_settings_reach_the_methods_that_have_them(tmp_path):
    blocks = [{"methods": ["fedavg"], "noise": ["none", {"kind": "ordinal", "rate": [0, 0.2]}]}, {"methods": "mine"}]
    variants = {"mine": {"method": "oct-fedsir", "relabel": False, "rounds": 9, "local_epochs": 4}}
    cells = read_grid(grid_file(tmp_path, blocks=blocks, variants=variants), {"distill": "false", "rounds": 7}).cells
    assert [(c.name, c.noise.name) for c in cells] == [
        ("fedavg", "none"),
        ("fedavg", "ordinal-0.2"),
        ("mine", "symmetric-0.5"),
    ]
    mine = cells[2].settings
    assert (mine.relabel, mine.distill, mine.rounds, mine.local_epochs, mine.image_size) == (False, False, 7, 4, 32)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({"methods": ["fedavgg"]}, [], "Did you mean 'fedavg'"),
        ({"methods": []}, [], "names no method"),
        ({"seed": 3}, [], "Did you mean 'seeds'"),
        ({"noise": {"kind": "symetric", "rate": 0.1}}, [], "Did you mean 'symmetric'"),
        ({"noise": 0.6}, [], "Write it like"),
        ({"splits": {"alpha": [1, 0]}}, [], "'alpha' cannot be 0"),
        ({"variants": {"twin": {"method": "fedavg", "relabel": False}}}, [], "no setting 'relabel'"),
        ({"variants": {"../x": {"method": "fedavg"}}, "methods": ["../x"]}, [], "names a folder"),
        ({"variants": {"fedavg": {"method": "concord"}}}, [], "another method's name"),
        ({}, ["--set", "round=3"], "Did you mean 'rounds'"),
        ({}, ["--set", "seed=3"], "under 'seeds'"),
        ({}, ["--set", "data=x"], "not a setting"),
        ({}, ["--shard", "0/2"], "from 1 to N"),
        ({}, [], "Pass --data"),
        ({}, ["--device", "gpu"], "'device' cannot be 'gpu'"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, cli, changes, arguments, message):
    result = cli("bench", grid_file(tmp_path, **changes), "--out", tmp_path / "out", *arguments)
    assert (result.status, message in result.err, (tmp_path / "out").exists()) == (2, True, False), result.err


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "grids").glob("*.yaml")))
def test_shipped_grids_are_valid(name):
    cells = read_grid(name, {}).cells
    assert {getattr(cell.settings, "identify", "published") for cell in cells} == {"published"}
    if name.startswith("paper-"):  # 5 methods, 3 alphas, 13 kinds of noise and 3 seeds, and 9 ceilings
        assert len(cells) == 5 * 3 * 13 * 3 + 9
        assert {(cell.settings.rounds, cell.settings.image_size) for cell in cells} == {(100, 128)}
    elif name == "frozen-trunk":  # 7 methods with 3 seeds and 4 ablations with one, and 9 ceilings
        assert len(cells) == (7 * 3 + 4) * 3 * 13 + 9
    else:
        left_out = {"concord", "label-check", "oct-fedsir", "fedsir", "spectral-pruning"} if "mild" in name else set()
        left_out |= {"concord-fast"} if "mild" in name else set()
        left_out |= {"inventory", "evaluate"}
        left_out |= {"sage"} if "kermany" in name else set()
        assert {cell.method for cell in cells} == set(method_names()) - left_out
