"""A coordinator whose FedAvg has moved on, and sites of which one has not. tests/release has a released site."""

import shutil

import pytest
import yaml

import octfl
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import decode, encode
from octfl.federation.settings import Settings
from octfl.flare.jobs import read_job
from octfl.methods import configuration, find_method
from octfl.methods.baselines.fedavg import FedAvg
from tests.support import ROOT, lay_out, lines, run_over_network

SMALL = {"rounds": 1, "backbone": "squeezenet1_1", "weights": "none"}


class NewerSettings(Settings):
    novelty: int = 0


class Older(FedAvg):
    settings_type = Settings

    @classmethod
    def _required_features(cls, settings):
        return set()


def no_method(name):
    raise octfl.InputError(f"There is no method '{name}'.")


@pytest.fixture(scope="module")
def fed(phantoms, tmp_path_factory):
    return lay_out(phantoms, tmp_path_factory.mktemp("fed"), {site: {"CNV": 3, "DME": 3} for site in "abc"})


@pytest.fixture
def older(fed, tmp_path, monkeypatch):
    """Gives a `fault` under which an older octfl answers for site b."""
    monkeypatch.setattr(FedAvg, "settings_type", NewerSettings)
    monkeypatch.setattr(configuration, "find_settings", lambda name: NewerSettings)
    monkeypatch.setattr(FedAvg, "_required_features", classmethod(lambda _, s: {"resets"} if s.seed == 1 else set()))

    def fault(find=lambda name: Older):
        runtime = SiteRuntime("b", SiteConfig(data=fed / "b", state=tmp_path / "run/sites/b"), find)
        return lambda site, message, deliver: (runtime.handle if site == "b" else deliver)(message)

    return fault


def test_requests_carry_only_changed_settings_and_the_opening_entry_all_of_them(older, fed, tmp_path):
    answer, sent = older(), []

    def listen(site, message, deliver):
        sent.append(decode(message, Request).settings)
        return answer(site, message, deliver)

    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=listen, **SMALL, batch_size=16, seed=3)

    assert summary["missing"] == []
    assert all(settings["seed"] == 3 and not {"batch_size", "novelty"} & settings.keys() for settings in sent)
    (opening,) = (entry for entry in octfl.audit_entries(tmp_path / "run/sites/a") if entry["action"] == "open")
    assert opening["detail"]["settings"] == NewerSettings(**sent[-1], secure_aggregation=False).model_dump()


@pytest.mark.parametrize(
    ("settings", "find", "lacked"),
    [
        ({"novelty": 1}, lambda name: Older, "the setting novelty"),
        ({"seed": 1}, lambda name: Older, "the feature resets"),
        ({"novelty": 1, "seed": 1}, lambda name: Older, "the setting novelty, the feature resets"),
        ({"novelty": 1}, no_method, "the method fedavg"),
    ],
)
def test_a_site_that_is_too_old_is_left_out_and_both_ends_are_told_why(settings, find, lacked, older, fed, tmp_path):
    run, answer, told = tmp_path / "run", older(find), []

    def listen(site, message, deliver):
        if decode(message, Request).step != "hello":
            told.append(f"b cannot take part: its octfl lacks {lacked} (" in (run / "run.log").read_text())
        return answer(site, message, deliver)

    summary = run_over_network(fed, run, "fedavg", fault=listen, **SMALL, **settings)

    assert set(told) == {True}
    assert [(m["round"], m["site"], lacked in m["reason"]) for m in summary["missing"]] == [(0, "b", True)]
    assert f"The job needs {lacked}, which" in (run / "sites/b/errors.log").read_text()
    assert not (run / "sites/b/audit.jsonl").exists()


def test_a_site_that_is_too_old_for_a_resumed_run_is_asked_for_nothing(older, fed, tmp_path):
    run = tmp_path / "run"
    run_over_network(fed, run, "fedavg", **SMALL, seed=1)
    sent = len(lines(run / "sites/b/messages.jsonl"))

    summary = run_over_network(fed, run, "fedavg", fault=older(), **SMALL | {"rounds": 2}, seed=1)

    assert [(m["round"], m["site"]) for m in summary["missing"]] == [(2, "b"), (3, "b")]
    assert [line["step"] for line in lines(run / "sites/b/messages.jsonl")[sent:]] == ["hello"]


def test_what_a_site_claims_to_have_never_reaches_the_lead(older, fed, tmp_path):
    def boast(site, message, deliver):
        response = decode(deliver(message), Response)
        response.body["features"] = ["method fedavg", "Smith", {"Smith": 1}]
        return encode(response)

    with pytest.raises(octfl.RunError, match="a, b, c: its octfl lacks the setting") as stopped:
        run_over_network(fed, tmp_path / "run", "fedavg", fault=boast, **SMALL)

    assert "Smith" not in str(stopped.value) + (tmp_path / "run/run.log").read_text()


def test_a_step_that_a_site_does_not_have_is_a_matter_of_versions(fed, tmp_path):
    runtime = SiteRuntime("a", SiteConfig(data=fed / "a", state=tmp_path), find_method)
    request = Request(run="r", attempt="1", method="fedavg", settings={}, round=0, step="retired", body={})

    assert decode(runtime.handle(encode(request)), Response).failure == "version"
    assert "the step 'retired' of fedavg" in (tmp_path / "errors.log").read_text()
    assert not (tmp_path / "audit.jsonl").exists()


def test_a_job_holds_what_differs_from_the_defaults_whatever_either_end_recommends(tmp_path, monkeypatch):
    recommended = shutil.copytree(ROOT / "app_configs", tmp_path / "app_configs") / "fedavg.yaml"
    monkeypatch.setattr(configuration, "shipped", lambda name: tmp_path / name)
    recommended.write_text("method: fedavg\nimage_size: 64\nrounds: 30\n")

    job = octfl.export_job(out=tmp_path / "job", method="fedavg", rounds=20, seed=5)

    stored = yaml.safe_load((job / "app/config/octfl.yaml").read_text())
    assert stored == {"format": 1, "method": "fedavg", "image_size": 64, "seed": 5}
    assert read_job(job / "app") == ("fedavg", Settings(image_size=64, seed=5, rounds=20))
