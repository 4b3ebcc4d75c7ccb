"""What a simulation takes over from an earlier one, and what it says of its sites' folders."""

import json
import shutil

import pytest

import octfl
from octfl.federation.server.joining import check_sites
from octfl.federation.settings import RunSettings
from tests.audit.history import WHO
from tests.support import TINY, fingerprint, lay_out

pytestmark = pytest.mark.usefixtures("tiny_network")
OPTIONS = {"method": "fedavg", "engine": "local", "rounds": 1, **TINY}


@pytest.fixture
def fed(phantoms, tmp_path):
    return lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 6, "DME": 6} for site in ("a", "b", "test")})


def decide_and_withdraw(run):
    relabelled = octfl.export_labels(run / "sites/a")[0]
    octfl.decide(run / "sites/a", relabelled.file, "relabel", label="DME", **WHO)
    withdrawn = octfl.export_labels(run / "sites/b")[0]
    octfl.withdraw_patient(run / "sites/b", patient=withdrawn.patient, by="A. Tester")


@pytest.mark.slow
def test_sites_from_begins_with_the_decisions_and_withdrawals_and_only_reads_the_earlier_run(fed, tmp_path):
    first = tmp_path / "first"
    second = tmp_path / "second"
    octfl.simulate(fed, out=first, **OPTIONS)
    decide_and_withdraw(first)
    before = fingerprint(first)

    summary = octfl.simulate(fed, out=second, sites_from=first, **OPTIONS)

    assert [(site["samples"], site["edits"]) for site in summary["sites"].values()] == [(12, 1), (11, 0)]
    assert fingerprint(first) == before
    assert fingerprint(first / "model") != fingerprint(second / "model")
    for run in (first, second):
        assert octfl.verify_audit(second / "sites/a", heads=run / "audit-heads.jsonl", labels=True).heads

    (fed / "b").rename(fed / "c")
    with pytest.raises(octfl.InputError, match="has the state of b, where the federation has c"):
        octfl.simulate(fed, out=tmp_path / "third", sites_from=first, **OPTIONS)
    with pytest.raises(octfl.InputError, match="holds no site's state"):
        octfl.simulate(fed, out=tmp_path / "third", sites_from=fed, **OPTIONS)
    assert not (tmp_path / "third").exists()


@pytest.mark.slow
def test_a_resume_says_what_it_will_not_take_in(fed, tmp_path, cli):
    run = tmp_path / "run"
    octfl.simulate(fed, out=run, min_sites=1, **OPTIONS)
    decide_and_withdraw(run)

    result = cli("simulate", fed, "--out", run, "--resume", "--engine", "local")

    for said in ("At a, people decided on 1 label", "At b, 1 patient withdrew", "--sites-from"):
        assert said in result.err
        assert said in (run / "report.html").read_text()


def test_test_patients_whom_a_site_holds_too_are_named_but_not_in_the_report(fed, tmp_path, cli):
    next((fed / "a/CNV").iterdir()).rename(fed / "a/CNV/scan-Zebedee-1.png")
    next((fed / "test/CNV").iterdir()).rename(fed / "test/CNV/scan-ZEBEDEE-2.png")
    settings = [f"--set={name}={value}" for name, value in OPTIONS.items() if name not in ("method", "engine")]

    result = cli("simulate", fed, "--out", tmp_path / "run", "--method", "fedavg", "--engine", "local", *settings)

    report = (tmp_path / "run/report.html").read_text()
    assert "The test set and a share 1 patient id" in report
    (warning,) = json.loads((tmp_path / "run/summary.json").read_text())["test_overlap"]
    assert warning in report
    assert ("ZEBEDEE" in result.err, "zebedee" in report.lower()) == (True, False)


@pytest.mark.parametrize("name", ["a\nINFO forged", "a\x1b[2J", "a\u2028b"])
def test_a_site_name_with_a_control_character_is_refused(fed, tmp_path, cli, name):
    shutil.move(fed / "a", fed / name)
    result = cli("simulate", fed, "--out", tmp_path / "run", "--method", "fedavg", "--engine", "local")
    assert (result.status, "control character" in result.err, result.err.count("\n")) == (2, True, 1)
    assert not (tmp_path / "run").exists()
    with pytest.raises(octfl.InputError, match="control character"):
        check_sites(RunSettings(), ["b", name])  # as a coordinator does with the sites that have connected
