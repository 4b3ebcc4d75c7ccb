"""The files that are generated, shipped or promised."""

import pytest

import octfl
from octfl.methods import method_names
from tests.support import ROOT, fingerprint
from tools.generate import reference_pages, write_jobs


def test_jobs_and_the_reference_are_fresh(tmp_path):
    write_jobs(tmp_path)
    assert fingerprint(tmp_path) == fingerprint(ROOT / "jobs"), "run 'make generated'"
    for path, text in reference_pages().items():
        assert text == path.read_text(encoding="utf-8"), "run 'make generated'"


def test_every_method_has_a_job_of_settings_alone():
    assert set(method_names()) <= {job.name for job in (ROOT / "jobs").iterdir()}
    files = [path for path in (ROOT / "jobs").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".yaml"}
    assert not [path for path in files if "/" in path.read_text()]


@pytest.mark.parametrize("name", octfl.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(octfl, name).__doc__
