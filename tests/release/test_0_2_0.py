"""Everything that 0.2.0 stored still opens, resumes and gives that release's answers."""

import json

import onnx
import pytest
import torch
import yaml
from safetensors.numpy import load_file
from werkzeug.security import check_password_hash

import octfl
from octfl.federation.privacy.budget import read_spending
from octfl.federation.protocol.records import write_record
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.flare.jobs import read_job
from octfl.methods.configuration import configure
from octfl.models import sources
from octfl.review.accounts import read_team
from octfl.storage.migrations.format_1_defaults import BY_METHOD, RUN, TRAINING
from octfl.storage.migrations.settings import upgrade_job
from tests.release.test_0_1_0 import attributes, resume, with_keys_of
from tests.support import ROOT, fingerprint, run_over_network

JOBS = ["private", "concord-fast", "concord", "oct-fedsir", "fedned", "paper-kermany"]
CONFIGS = ["fast", "named-weights", "private", "concord", "random-weights", "spectral", "confirmed", "ranked", "fedned"]


@pytest.fixture(scope="module")
def recorded(fixtures):
    """What 0.2.0 read from its files."""
    return json.loads((fixtures / "0.2.0/answers.json").read_text())


def assert_predicts(model, fixtures, expected, tolerance=1e-3):
    rows = octfl.predict(model, fixtures / "fed/test", device="cpu").rows
    for row, (file, frame, label, probabilities) in zip(rows, expected, strict=True):
        assert (row.file, row.frame, row.label) == (file, frame, label)
        assert row.probabilities == pytest.approx(probabilities, abs=tolerance)


def test_a_concord_fast_model_gives_the_same_probabilities(copy_of, fixtures, recorded):
    run = copy_of("0.2.0/fast")
    published = sources.download(sources.DINOV2_SMALL, "")
    with (run / "model/model.safetensors").open("r+b") as file:  # the archive has zeros for the published weights
        for offset, name in recorded["blanked"].items():
            file.seek(int(offset))
            file.write(published[name].numpy().tobytes())

    assert_predicts(run, fixtures, recorded["predictions"]["fast"])


def test_a_private_model_gives_the_same_probabilities(fixtures, recorded):
    assert_predicts(fixtures / "0.2.0/private", fixtures, recorded["predictions"]["private"])


def square_matrices(tensors):
    """The tensors that have a row and a column for each feature and the constant."""
    side = tensors["head.coefficients"].shape[1]
    return [name for name, tensor in tensors.items() if tuple(tensor.shape) == (side, side)]


@pytest.mark.slow
def test_no_export_carries_a_released_models_matrix_on(fixtures, tmp_path):
    model = fixtures / "0.2.0/private/model"
    released = load_file(model / "model.safetensors")
    assert square_matrices(released) == ["head.inverse"]

    octfl.export_model(model, out=tmp_path / "bundle", format="monai-bundle")
    octfl.export_model(model, out=tmp_path / "onnx", format="onnx")

    assert square_matrices(torch.load(tmp_path / "bundle/models/model.pt")) == []
    shapes = [tuple(tensor.dims) for tensor in onnx.load(tmp_path / "onnx/model.onnx").graph.initializer]
    assert released["head.inverse"].shape not in shapes


@pytest.mark.parametrize("run", ["fast", "private"])
def test_a_resumed_run_takes_up_a_released_model_without_its_matrix(run, copy_of, fixtures):
    """The archive has no checkpoint with a model in it, so this puts the release's weights into one."""
    folder = copy_of("0.2.0/private-killed")
    killed = Checkpoint.load(folder)
    settings = yaml.safe_load((fixtures / f"0.2.0/{run}/config.yaml").read_text())
    released = load_file(fixtures / f"0.2.0/{run}/model/model.safetensors")
    settings = {key: value for key, value in settings.items() if key not in ("format", "method")}
    finished = Checkpoint(run=killed.run, method=killed.method, settings=settings, state={"weights": released})
    write_record(folder / CHECKPOINT, finished, version=1)

    weights = Checkpoint.load(folder).state["weights"]

    assert (square_matrices(released), square_matrices(weights)) == (["head.inverse"], [])


@pytest.mark.parametrize("run", ["fast", "private", "masked-killed", "private-killed"])
def test_a_run_gets_its_report(run, copy_of):
    assert "concord" in octfl.write_report(copy_of(f"0.2.0/{run}")).read_text(encoding="utf-8")


def test_a_masked_run_resumes_masked_and_ends_with_the_model_that_the_release_made(copy_of, fixtures, monkeypatch):
    """Both train in float32. The archive's answers are from a CPU with bf16, which moves them by up to 0.0012."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    released = json.loads((ROOT / "tests/release/0.2.0-resumed-in-float32.json").read_text())
    run = copy_of("0.2.0/masked-killed")

    summary = resume(fixtures, run)

    assert (summary["rounds_completed"], summary["privacy"]["secure_aggregation"]) == (2, True)
    assert_predicts(run, fixtures, released)


@pytest.mark.slow
def test_a_masked_run_killed_inside_its_check_repeats_it_and_doubts_the_same_site(copy_of, fixtures, recorded):
    run = copy_of("0.2.0/masked-killed-in-check")

    summary = resume(fixtures, run)

    assert summary["privacy"]["secure_aggregation"] is True
    doubted = [site["evidence"]["table_needed"] for site in summary["sites"].values()]
    assert doubted == [site["flagged"] for site in recorded["checked"].values()] == [False, False, True]


def test_a_private_run_resumes_with_the_noise_that_it_drew_and_no_second_charge(copy_of, fixtures):
    run = copy_of("0.2.0/private-killed")
    states = sorted(run.glob("sites/*"))
    spent = [read_spending(state) for state in states]
    drawn = {folder: fingerprint(folder) for folder in run.glob("sites/*/runs/*/private")}
    assert [spending.epsilon() for spending in spent] == pytest.approx([8, 8, 8], abs=1e-3)

    resume(fixtures, run)

    assert [read_spending(state) for state in states] == spent
    assert len(drawn) == 3
    for folder, files in drawn.items():
        assert files.items() < fingerprint(folder).items()


def test_a_private_run_still_refuses_to_resume_with_a_larger_budget(copy_of, fixtures):
    with pytest.raises(octfl.RunError, match="keeps the settings"):
        octfl.simulate(fixtures / "fed", out=copy_of("0.2.0/private-killed"), resume=True, engine="local", epsilon=9)


def test_the_budget_that_a_killed_private_run_spent_counts_against_a_new_one(copy_of, fixtures, tmp_path):
    states = copy_of("0.2.0/private-killed") / "sites"
    policy = {"all": {"epsilon_budget": 8}}
    private = {"epsilon": 1, "classes": ["CNV", "DME", "NORMAL"]}

    with pytest.raises(octfl.RunError, match="would pass its 'epsilon_budget'"):
        run_over_network(fixtures / "fed", tmp_path / "next", "concord-fast", states=states, site=policy, **private)


def test_a_state_keeps_its_accounts_grades_and_withdrawal(copy_of, recorded, tmp_path):
    state = copy_of("0.2.0/graded")
    graded = recorded["graded"]

    assert attributes([graded["verified"]], [octfl.verify_audit(state)]) == [graded["verified"]]
    assert with_keys_of(graded["entries"], octfl.audit_entries(state)) == graded["entries"]
    assert attributes(graded["labels"], octfl.export_labels(state)) == graded["labels"]
    roles = {reviewer.name: reviewer.role for reviewer in octfl.list_reviewers(state)}
    assert roles == {"Ada": "grader", "Ben": "grader", "Cy": "adjudicator"}
    assert check_password_hash(read_team(state).find("Ada").password, "password of Ada")
    assert octfl.required_graders(state) == 2
    assert octfl.export_grades(state, out=tmp_path / "grades") == 2


def test_a_withdrawn_patient_stays_out_of_a_new_run(copy_of, fixtures, answers, tmp_path):
    states = tmp_path / "states"
    states.mkdir()
    copy_of("0.2.0/graded").rename(states / answers["noisy"])
    settings = {"rounds": 1, "backbone": "squeezenet1_1", "weights": "none"}

    summary = run_over_network(fixtures / "fed", tmp_path / "next", "fedavg", states=states, **settings)

    held = len(list((fixtures / "fed" / answers["noisy"]).rglob("*.png")))
    assert summary["sites"][answers["noisy"]]["samples"] == held - 2


def with_effect(method, settings):
    """The release's settings, without those that had no effect."""
    ignored = {"min_evidence_per_scan"}
    if method in ("label-check", "concord-fast"):
        ignored |= TRAINING.keys()
    if settings.get("identify") == "spectral":
        settings = settings | {"identify": "published"}
        ignored |= {"check_backbone", "min_evidence", "min_noise_rate"}
    return {key: value for key, value in settings.items() if key not in ignored}


def assert_same_meaning(released, method, settings):
    expected = with_effect(method, released)
    assert settings.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize("job", [*(f"0.2.0/job-{name}" for name in JOBS), "job-label-check", "job-concord"])
def test_a_job_means_what_it_meant(job, fixtures, recorded):
    method, settings = read_job(fixtures / job / "app")
    assert_same_meaning(recorded["settings"][job], method, settings)
    if method in ("oct-fedsir", "fedned"):
        assert (settings.closed_form_head, settings.rate_decay) == (False, 1)
        assert settings.identify == ("confirmed" if job.endswith("oct-fedsir") else "published")


def config_of_a_run(method, folder):
    """A `config.yaml` as the release wrote it, with every setting."""
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump({"format": 1, "method": method, **RUN, **BY_METHOD[method]}))
    return path


@pytest.mark.parametrize("method", BY_METHOD)
def test_a_runs_config_file_repeats_the_run(method, tmp_path):
    _, repeated = configure(None, config_of_a_run(method, tmp_path), {})
    _, stored = configure(None, None, {}, base=upgrade_job({"method": method}))

    assert repeated == stored


def test_a_runs_config_file_gives_another_method_its_recipe_but_not_its_test_of_the_sites(tmp_path):
    _, settings = configure("oct-fedsir", config_of_a_run("fedcorr", tmp_path), {})

    assert (settings.closed_form_head, settings.rate_decay, settings.identify) == (False, 1, "confirmed")


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_file_means_what_it_meant(name, fixtures, recorded):
    method, settings = configure(None, fixtures / f"0.2.0/{name}.yaml", {})
    recipe = set() if method == "concord" else {"rounds", "image_size", "frozen_stages"}  # an absent one is today's
    if name == "confirmed":
        recipe.add("relabel_margin")
    released = {key: value for key, value in recorded["settings"][f"{name}.yaml"].items() if key not in recipe}
    assert_same_meaning(released, method, settings)
