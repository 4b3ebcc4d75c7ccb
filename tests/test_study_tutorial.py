"""The study tutorial, on phantoms. Its last section needs real kits, and is only parsed, in `test_docs.py`."""

import csv
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import ROOT
from tests.test_docs import FENCED, SMALL, words

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unsynced")]


def follow(text, cli):
    """Do what the text's blocks say, and return what the commands printed."""
    printed = ""
    for language, block in FENCED.findall(text):
        if language == "python":
            exec(block, {})
        elif language == "yaml":
            Path("study.yaml").write_text(block)
        else:
            for line in block.splitlines():
                if line.startswith("mv "):
                    shutil.move(*words(line))
                    continue
                result = cli(*words(line), *(SMALL.split() if line.startswith("octfl simulate") else []))
                assert result.status == 0, f"{line}\n{result.err}"
                printed += result.out
    return printed


def test_three_hospitals_train_a_fourth_validates_and_the_report_has_every_table(phantoms, tmp_path, monkeypatch, cli):
    text = (ROOT / "docs/tutorial/study.md").read_text(encoding="utf-8").partition("## The same on real kits")[0]
    monkeypatch.chdir(tmp_path)
    Path("scans").symlink_to(phantoms)

    printed = follow(text, cli)

    assert "At site-4, where it was not trained" in printed
    assert "No shift was found" in printed
    trained, validated = (json.loads(Path(run, "summary.json").read_text()) for run in ("run", "validation"))
    assert validated["classes"] == ["CNV", "DME", "DRUSEN", "NORMAL"]
    assert list(validated["evaluation"]["bases"].values()) == ["held_back"] * 3 + ["external"]
    external = validated["sites"]["site-4"]["samples"]
    assert external < validated["evaluation"]["pooled"]["samples"] <= external + 0.32 * (192 - external)
    assert validated["evaluation"]["pooled"]["referral"]["sensitivity"] > 0.8
    assert all(site["gain"]["federated"] >= site["gain"]["alone"] for site in trained["sites"].values())
    files = re.findall(r"`((?:run|validation)/(?:tables|figures)/[^`]+)`", text)
    assert len(files) > 10
    for file in files:
        if file.endswith(".svg"):
            assert ElementTree.parse(file).findall(".//{*}path"), file
        else:
            header, *rows = csv.reader(Path(file).read_text(encoding="utf-8").splitlines())
            assert {len(row) for row in rows} == {len(header)}, file
