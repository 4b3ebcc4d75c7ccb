import csv
import io
import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import OCTFL, fingerprint, lines, save_pictures

SMALL = ["--engine", "local", "--set", "image_size=32"]


def test_help_loads_nothing_heavy():
    code = "import sys, octfl.cli; print(*{'torch', 'nvflare', 'numpy', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""


@pytest.mark.slow
def test_a_run_has_the_promised_files_and_can_be_extended(federation, tmp_path, cli):
    run = tmp_path / "my run é"
    result = cli("simulate", federation, "--method", "concord", "--rounds", 2, "--out", run, *SMALL)

    assert result.status == 0
    assert all(word in result.out for word in ("noisy", "macro-F1", "recovery", "precision", "false corrections"))
    assert "Round 2 of 2" in result.err
    summary = json.loads((run / "summary.json").read_text())
    assert summary.items() >= {"format": 2, "method": "concord", "engine": "local", "rounds_completed": 2}.items()
    assert summary["test"].keys() == {"accuracy", "macro_f1"}
    assert yaml.safe_load((run / "config.yaml").read_text())["classes"] == summary["classes"]
    assert json.loads((run / "model/model.json").read_text())["image_size"] == 32
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in board.Tensors("test/accuracy")] == [1, 2]

    (noisy,) = summary["truth"]["noisy_sites"]
    rows = list(csv.DictReader(io.StringIO(cli("labels", "export", run / "sites" / noisy).out)))
    assert list(rows[0]) == ["file", "frame", "original_label", "label", "source"]
    assert all((federation / noisy / row["file"]).is_file() for row in rows)
    edited = [row for row in rows if row["label"] != row["original_label"]]
    assert [row["source"] for row in edited] == ["method"] * summary["sites"][noisy]["edits"]
    assert edited[0]["file"] in cli("audit", "show", run / "sites" / noisy).out
    assert cli("audit", "verify", run / "sites" / noisy, "--heads", run / "audit-heads.jsonl").status == 0

    before = fingerprint(run)
    assert cli("simulate", federation, "--method", "fedavg", "--out", run, *SMALL).status == 2
    assert "seed=0" in cli("simulate", federation, "--out", run, "--resume", "--seed", 5).err
    assert fingerprint(run) == before
    assert cli("simulate", federation, "--out", run, "--resume", "--rounds", 3, "--engine", "local").status == 0
    assert [line["round"] for line in lines(run / "metrics.jsonl")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "oct-fedsur"], "Did you mean 'oct-fedsir'"),
        (["--set", "image_sise=64"], "Did you mean 'image_size'"),
        (["--set", "backbone=resnet19"], "Did you mean 'resnet18'"),
        (["--set", "label_edits=apply"], "no setting 'label_edits'"),
        (["--set", "augment=flip,vflip"], "'augment' cannot be 'vflip'"),
        (["--set", "rounds"], "has no '='"),
        (["--rounds", "0"], "'rounds' cannot be 0"),
        (["--set", "weights=missing.pth"], "which is no file"),
        (["--set", "device=cuda:99"], "GPUs"),
        (["--set", "trusted_sites=site-9"], "not in the run"),
        (["--set", "classes=CNV,DME"], "labels.csv, row"),
        (["--config", "missing.yaml"], "neither a file nor a preset"),
        (["--engine", "flower"], "no engine"),
        (["--resume"], "no run to resume"),
    ],
)
def test_bad_usage_gets_one_message_and_leaves_nothing(arguments, message, federation, tmp_path, cli):
    result = cli("simulate", federation, "--method", "fedavg", "--out", tmp_path / "run", *SMALL, *arguments)
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("data check {}/missing", "is not a folder"),
        ("data check {}", "no readable scan"),
        ("data split {data} --out {}/fed --sites 90", "cannot be split"),
        ("data split {data} --out {}/fed --rate 60", "--rate is 60"),
        ("data split {data} --out {data}/fed", "only reads"),
        ("simulate {data}/CNV --method fedavg --out {}/run", "holds no site"),
        ("simulate {} --method fedavg --out {}/run", "only reads"),
        ("simulate {data} --method fedavg --out {}/run --set image_size=32", "'octfl data split' first"),
        ("audit verify {}", "holds no audit.jsonl"),
        ("labels export {}", "holds no audit.jsonl"),
        ("job export --method fedavg --out {}/job --set weights=/srv/w.pth", "carries no path"),
        ("job submit {} --kit {}", "not a job folder"),
        ("site check {}", "not a hospital's kit"),
        ("poc up {data} --workspace {}/it's", "without spaces, quotes"),
        ("poc down --workspace {}", "not a POC workspace"),
        ("provision {}/project.yml --out {}/kits", "Cannot read"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(command, message, phantoms, tmp_path, cli):
    result = cli(*(word.format(tmp_path, data=phantoms) for word in command.split()))
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert message in result.err
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_weights_that_cannot_be_had_are_never_replaced_by_random_ones(federation, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = [OCTFL, "simulate", federation, "--method", "fedavg", "--out", tmp_path / "run", *SMALL]
    result = subprocess.run(command, env=offline, capture_output=True, text=True)
    progress, error = result.stderr.splitlines()
    assert (result.returncode, progress) == (2, "Secure aggregation is on")
    assert "local file, or to 'none'" in error
    assert not (tmp_path / "run").exists()


def test_one_bad_scan_is_named_and_a_diverging_loss_fails_the_run(federation, tmp_path, cli):
    fed = shutil.copytree(federation, tmp_path / "fed")
    broken = next((fed / "site-1/CNV").iterdir())
    broken.write_bytes(broken.read_bytes()[:100])
    result = cli(
        "simulate", fed, "--method", "fedavg", "--out", tmp_path / "run", *SMALL, "--set", "learning_rate=1e30"
    )
    assert broken.name in result.err
    assert result.status == 1
    assert "no longer finite (lower 'learning_rate')" in result.err.splitlines()[-1]


def test_names_stay_text_in_a_terminal_and_in_a_spreadsheet(tmp_path, cli):
    save_pictures(tmp_path / "fed/a", *(f"{c}/{i}\x1b[2J.png" for c in ("=1+1", "NO") for i in range(3)))
    (tmp_path / "settings.yaml").write_text("classes: [NO, =1+1]\nweights: none\nrounds: 1\n")
    options = ["--method", "fedavg", "--config", tmp_path / "settings.yaml", *SMALL]
    assert cli("simulate", tmp_path / "fed", "--out", tmp_path / "run", *options).status == 0
    assert "\x1b" not in cli("audit", "show", tmp_path / "run/sites/a", "--all").out
    rows = list(csv.reader(io.StringIO(cli("labels", "export", tmp_path / "run/sites/a").out)))
    assert (rows[1][0][:5], rows[1][2], rows[-1][2]) == ("'=1+1", "'=1+1", "NO")
