"""The files that are generated, shipped or promised."""

import re

import pytest

import octfl
from octfl.methods import method_names
from tests.support import ROOT, fingerprint
from tools.generate import reference, write_jobs


def test_jobs_and_the_reference_are_fresh(tmp_path):
    write_jobs(tmp_path)
    assert fingerprint(tmp_path) == fingerprint(ROOT / "jobs"), "run 'make generated'"
    assert reference() == (ROOT / "docs/reference.md").read_text(encoding="utf-8"), "run 'make generated'"


def test_every_method_has_a_job_of_settings_alone():
    assert set(method_names()) <= {job.name for job in (ROOT / "jobs").iterdir()}
    files = [path for path in (ROOT / "jobs").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".yaml"}
    assert not [path for path in files if "/" in path.read_text()]


@pytest.mark.parametrize("name", octfl.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(octfl, name).__doc__


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
