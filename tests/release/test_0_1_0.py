"""Everything that 0.1.0 stored still opens, resumes and gives the release's answers."""

import json
import pkgutil
import re
import shutil
import subprocess
import sys
from collections import Counter
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import yaml

import octfl
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.settings import RunSettings, TrainingSettings
from octfl.flare.jobs import read_job
from tests.support import ROOT, lines, run_over_network

RUNS = ["finished", "reviewed", "killed", "killed-after-check", "killed-in-check"]


def with_keys_of(recorded, found):
    """`found`, without the keys that have been added since the release."""
    return [{key: item[key] for key in old} for old, item in zip(recorded, found, strict=True)]


def attributes(recorded, items):
    return [{key: getattr(item, key) for key in old} for old, item in zip(recorded, items, strict=True)]


def resume(fixtures, run, **settings):
    """Finish a run, and check that every site's log has only grown and agrees with the run's heads."""
    before = {path: path.read_bytes() for path in run.glob("sites/*/audit.jsonl")}
    summary = octfl.simulate(fixtures / "fed", out=run, resume=True, engine="local", **settings)
    assert (len(before), summary["missing"]) == (3, [])
    for path, content in before.items():
        assert path.read_bytes().startswith(content)
        assert octfl.verify_audit(path.parent, heads=run / "audit-heads.jsonl", labels=True).heads > 1
    return summary


def edits(entries):
    return [(entry["round"], entry["scan"], entry["new"]) for entry in entries if entry["action"] == "edit"]


@pytest.mark.parametrize("run", RUNS)
def test_a_sites_state_verifies_and_gives_the_same_entries_and_labels(run, fixtures, answers):
    state, recorded = fixtures / run / "sites" / answers["noisy"], answers["states"][run]
    heads = fixtures / run / "audit-heads.jsonl" if recorded["verified"]["heads"] else None

    verified = octfl.verify_audit(state, heads=heads, labels=bool(heads))

    assert attributes([recorded["verified"]], [verified]) == [recorded["verified"]]
    assert with_keys_of(recorded["entries"], octfl.audit_entries(state)) == recorded["entries"]
    assert attributes(recorded["labels"], octfl.export_labels(state)) == recorded["labels"]


def test_reviewers_decisions_outlast_a_new_run_and_can_be_added_to(copy_of, fixtures, answers, tmp_path):
    states = copy_of("reviewed") / "sites"
    state, labels = states / answers["noisy"], answers["states"]["reviewed"]["labels"]
    decided = {row["file"]: row["label"] for row in labels if row["source"] == "reviewer"}
    assert len(decided) == 4  # one each accepted, kept, relabelled and excluded; a fifth was undone
    another = next(row for row in labels if row["source"] == "original")

    octfl.decide(state, another["file"], "exclude", by="B. Tester", reason="A test.")
    settings = {"rounds": 1, "backbone": "squeezenet1_1", "weights": "none"}
    run_over_network(fixtures / "fed", tmp_path / "next", "fedavg", states=states, **settings)

    found = {row.file: row.label for row in octfl.export_labels(state, run="next") if row.source == "reviewer"}
    assert found == decided | {another["file"]: None}
    assert octfl.verify_audit(state, heads=tmp_path / "next/audit-heads.jsonl", labels=True).heads > 1


def test_the_review_page_lists_the_open_and_the_decided_proposals(copy_of, answers):
    state, entries = copy_of("reviewed") / "sites" / answers["noisy"], answers["states"]["reviewed"]["entries"]
    latest = {entry["scan"]: entry["action"] for entry in entries if entry["actor_type"] == "person"}
    decided = {scan for scan, action in latest.items() if action != "undo"}
    found = {entry["scan"] for entry in entries if entry["action"] in ("propose", "suspect")}

    def ask(path, body=None):
        connection = HTTPConnection(address.netloc)
        token = address.query.removeprefix("token=")
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request("GET" if body is None else "POST", f"/{token}/{path}", body and json.dumps(body), headers)
        with connection.getresponse() as response:
            return ask(path, body) if response.status == 503 else response.read()

    def queue(**body):
        return {row["scan"] for row in json.loads(ask("queue", {"run": "reviewed", **body}))["rows"]}

    command = [sys.executable, "-m", "octfl", "review", state, "--port", "0"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = urlsplit(server.stdout.readline().strip())
            assert (queue(), queue(status="decided")) == (found - decided, decided)
            assert ask(f"scans/{min(found)}/picture?run=reviewed").startswith(b"\x89PNG")
        finally:
            server.terminate()


@pytest.mark.parametrize("model", ["finished", "model-fedgrc", "model-cafedcl"])
def test_a_model_gives_the_same_predictions(model, fixtures, answers):
    rows = octfl.predict(fixtures / model, fixtures / "fed/test", device="cpu").rows

    for row, (file, frame, label, probabilities) in zip(rows, answers["predictions"][model], strict=True):
        assert (row.file, row.frame, row.label) == (file, frame, label)
        assert row.probabilities == pytest.approx(probabilities, abs=1e-3)


@pytest.mark.parametrize(("run", "method"), [("finished", "concord"), ("killed", "oct-fedsir")])
def test_a_run_gets_its_report(run, method, copy_of, answers):
    page = octfl.write_report(copy_of(run)).read_text(encoding="utf-8")

    assert method in page
    assert answers["noisy"] in page


def test_a_checkpoint_says_which_sites_the_test_flagged(fixtures, answers):
    judgements = Checkpoint.load(fixtures / "finished").state["judgements"]

    assert [site for site, judgement in judgements.items() if judgement["labels_doubted"]] == [answers["noisy"]]


def test_a_finished_run_goes_on_for_more_rounds(copy_of, fixtures, answers):
    run = copy_of("finished")
    before = lines(run / "metrics.jsonl")

    summary = resume(fixtures, run, rounds=3)

    assert summary["privacy"]["secure_aggregation"] is False
    assert (summary["rounds_completed"], with_keys_of(before, lines(run / "metrics.jsonl")[:2])) == (3, before)
    labels = answers["states"]["finished"]["labels"]
    assert attributes(labels, octfl.export_labels(run / "sites" / answers["noisy"])) == labels


def test_a_run_killed_part_way_resumes_after_its_last_round(copy_of, fixtures, answers):
    run = copy_of("killed")
    before = lines(run / "metrics.jsonl")

    summary = resume(fixtures, run)

    assert (summary["rounds_completed"], with_keys_of(before, lines(run / "metrics.jsonl")[:2])) == (3, before)
    assert [name for name, site in summary["sites"].items() if site["flagged"]] == [answers["noisy"]]
    assert set(Counter(edits(octfl.audit_entries(run / "sites" / answers["noisy"]))).values()) == {1}


def test_a_run_killed_after_its_check_resumes_with_that_checks_results(copy_of, fixtures, answers):
    run, recorded = copy_of("killed-after-check"), answers["states"]["killed-after-check"]
    checked = json.loads((run / "progress.json").read_text())["sites"]

    summary = resume(fixtures, run)

    state = run / "sites" / answers["noisy"]
    assert (summary["rounds_completed"], summary["sites"][answers["noisy"]]["edits"] > 0) == (1, True)
    assert with_keys_of(checked.values(), summary["sites"].values()) == list(checked.values())
    assert edits(octfl.audit_entries(state)) == edits(recorded["entries"])
    assert attributes(recorded["labels"], octfl.export_labels(state)) == recorded["labels"]


@pytest.mark.slow
def test_a_run_killed_inside_its_check_repeats_it_and_logs_no_edit_twice(copy_of, fixtures, answers):
    run = copy_of("killed-in-check")
    assert edits(answers["states"]["killed-in-check"]["entries"])

    resume(fixtures, run)

    assert set(Counter(edits(octfl.audit_entries(run / "sites" / answers["noisy"]))).values()) == {1}


def assert_same_settings(stored, method, settings):
    """Only the settings that had no effect may be gone."""
    found = {"format": 1, "method": method, **settings.model_dump()}
    ignored = {"min_evidence_per_scan"}
    if method == "label-check":
        ignored |= TrainingSettings.model_fields.keys() - RunSettings.model_fields.keys()
    kept = {key: value for key, value in stored.items() if key not in ignored}
    if kept.get("identify") == "spectral":
        kept["identify"] = "published"  # its present name
    assert {key: found[key] for key in kept} == kept


@pytest.mark.parametrize("job", ["job", "job-label-check", "job-concord", "job-oct-fedsir"])
def test_a_job_keeps_its_settings(job, fixtures):
    stored = yaml.safe_load((fixtures / job / "app/config/octfl.yaml").read_text())

    assert_same_settings(stored, *read_job(fixtures / job / "app"))


@pytest.mark.parametrize("run", ["finished", "reviewed", "killed"])
def test_a_runs_settings_make_a_job_with_the_same_settings(run, fixtures, tmp_path):
    changes = {} if run == "reviewed" else {"weights": "none"}  # a job carries no path
    stored = yaml.safe_load((fixtures / run / "config.yaml").read_text()) | changes

    job = octfl.export_job(out=tmp_path / "job", config=fixtures / run / "config.yaml", **changes)

    assert_same_settings(stored, *read_job(job / "app"))


def test_a_job_runs(fixtures, tmp_path):
    method, settings = read_job(fixtures / "job/app")

    summary = run_over_network(fixtures / "fed", tmp_path / "run", method, **settings.model_dump())

    assert (summary["method"], summary["rounds_completed"], summary["missing"]) == ("fedavg", 1, [])


def test_the_classes_that_jobs_and_kits_name_can_be_built(fixtures, tmp_path, monkeypatch):
    from nvflare.apis.executor import Executor
    from nvflare.apis.impl.controller import Controller
    from nvflare.apis.storage import StorageSpec

    files = [*fixtures.glob("job/app/config/*.json"), *fixtures.glob("kit/*/local/resources.json.default")]
    paths = sorted({path for file in files for path in re.findall(r'"(octfl\.[\w.]+)"', file.read_text())})
    controller, executor, storage = map(pkgutil.resolve_name, paths)
    monkeypatch.chdir(tmp_path)

    assert isinstance(controller(), Controller)
    assert isinstance(executor(), Executor)
    assert isinstance(storage(folder="snapshot-storage"), StorageSpec)


def test_a_hospitals_kit_passes_its_check_and_the_servers_finds_its_runs(copy_of, fixtures, answers):
    kit = copy_of("kit")

    site = SiteConfig.read(kit / "hospital-a/local/site.yaml")
    failed = {finding.topic for finding in octfl.check_site(kit / "hospital-a") if finding.status == "FAIL"}

    assert (site.data, site.label_edits) == (fixtures / "fed" / answers["noisy"], "review")
    assert failed == {"certificates", "server"}  # the fixtures hold no certificate or key
    assert CoordinatorConfig.read(kit / "localhost/local/coordinator.yaml").runs.resolve() == kit / "localhost/runs"


def test_a_grids_results_are_tabulated_with_the_settings_that_they_had(tmp_path):
    out = tmp_path / "results"
    out.mkdir()
    shutil.copy(ROOT / "tests/release/0.1.0-grid-results.jsonl", out / "results.jsonl")

    rows = octfl.bench("kermany", out=out, dry_run=True).rows

    assert sum(row["status"] == "done" for row in rows) == len(lines(out / "results.jsonl"))
    with pytest.raises(octfl.InputError, match="was run with identify=confirmed, not published"):
        octfl.bench("kermany", out=out, dry_run=True, identify="published")
