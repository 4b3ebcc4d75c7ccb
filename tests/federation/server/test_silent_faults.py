"""Faults that could end in a wrong result which looks like success."""

import shutil

import pytest

import octfl
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from tests.audit.history import WHO
from tests.support import lay_out, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")


class Crash(BaseException):
    pass


def crash_in(number):
    def fault(site, message, deliver):
        if decode(message, Request).round == number:
            raise Crash
        return deliver(message)

    return fault


def cut_log(state, lines):
    kept = (state / "audit.jsonl").read_bytes().splitlines(keepends=True)[:-lines]
    (state / "audit.jsonl").write_bytes(b"".join(kept))


@pytest.mark.parametrize("damage", [lambda state: cut_log(state, 1), shutil.rmtree])
def test_a_run_does_not_resume_on_a_log_that_has_lost_entries(damage, federation, tmp_path):
    with pytest.raises(Crash):
        run_over_network(federation, tmp_path / "run", "fedavg", rounds=3, fault=crash_in(2))
    backup = shutil.copytree(state := tmp_path / "run/sites/site-2", tmp_path / "backup")
    damage(state)

    with pytest.raises(octfl.RunError, match=r"site-2 .* Restore its state folder"):
        run_over_network(federation, tmp_path / "run", "fedavg", rounds=3)
    shutil.copytree(backup, state, dirs_exist_ok=True)
    assert run_over_network(federation, tmp_path / "run", "fedavg", rounds=3)["missing"] == []


def test_a_site_whose_log_is_cut_during_the_run_takes_no_further_part(federation, tmp_path):
    def cut(site, message, deliver):
        if (site, decode(message, Request).round) == ("site-2", 2):
            cut_log(tmp_path / "run/sites/site-2", 1)
        return deliver(message)

    summary = run_over_network(federation, tmp_path / "run", "fedavg", rounds=3, fault=cut, secure_aggregation=False)
    assert [(m["round"], "audit log" in m["reason"]) for m in summary["missing"]] == [(2, True), (3, True), (4, True)]


def test_saved_state_follows_its_scan_when_a_renamed_folder_changes_the_order(phantoms, tmp_path):
    fed = lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 10, "NORMAL": 10} for site in ("a", "b", "c")})
    for site in fed.iterdir():
        rows = [f"{path.relative_to(site)},{path.parent.name}" for path in site.glob("*/*")]
        (site / "labels.csv").write_text("\n".join(["file,label", *rows]))
    settings = {"method": "fedelc", "rounds": 4, "holdback": 0.2}
    run_over_network(fed, tmp_path / "whole/run", **settings)
    with pytest.raises(Crash):
        run_over_network(fed, tmp_path / "run", fault=crash_in(4), **settings)
    for site in fed.iterdir():
        (site / "CNV").rename(site / "wet")
        (site / "labels.csv").write_text((site / "labels.csv").read_text().replace("\nCNV/", "\nwet/"))

    assert run_over_network(fed, tmp_path / "run", **settings)["missing"] == []
    whole, resumed = ((tmp_path / run / "model/model.safetensors").read_bytes() for run in ("whole/run", "run"))
    assert resumed == whole


def test_a_site_that_reopens_a_run_makes_again_what_its_cache_has_lost(federation, tmp_path):
    def spoil(site, message, deliver):
        answer = deliver(message)
        if (site, decode(message, Request).step) == ("site-2", "hello"):
            for path in (tmp_path / "cache").glob("*/*.bin"):
                path.write_bytes(bytes(path.stat().st_size))
        return answer

    run_over_network(federation, tmp_path / "whole/run", "fedavg", rounds=1)
    own = {"site-2": {"cache": tmp_path / "cache"}}
    run_over_network(federation, tmp_path / "run", "fedavg", rounds=1, site=own, fault=spoil)

    whole, mended = ((tmp_path / run / "model/model.safetensors").read_bytes() for run in ("whole/run", "run"))
    assert mended == whole


def test_a_sites_own_errors_log_says_that_decisions_lost_their_scan(phantoms, tmp_path):
    fed = lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 6, "NORMAL": 5} for site in "ab"})
    run_over_network(fed, tmp_path / "first", "fedavg", rounds=1)
    state = tmp_path / "first/sites/a"
    entry = next(entry for entry in octfl.audit_entries(state) if entry["action"] == "import")
    octfl.decide(state, entry["file"], "exclude", **WHO)
    (fed / "a" / entry["file"]).unlink()

    run_over_network(fed, tmp_path / "second", "fedavg", states=state.parent, rounds=1)

    assert "1 of people's decisions lost their scan" in (state / "errors.log").read_text()


@pytest.mark.parametrize(("masked", "cause"), [(False, "not finite"), (True, "too large")])
def test_a_model_that_predicts_nan_after_one_step_fails_the_run(masked, cause, federation, tmp_path):
    settings = {"batch_size": 256, "learning_rate": 1e30, "secure_aggregation": masked}
    with pytest.raises(octfl.RunError, match=rf"{cause}.*learning_rate"):
        run_over_network(federation, tmp_path / "run", "fedavg", rounds=1, **settings)
    assert not (tmp_path / "run/model").exists()


def test_a_model_no_better_than_the_commonest_class_is_called_so(federation, tmp_path):
    summary = run_over_network(federation, tmp_path / "run", "fedavg", rounds=1, batch_size=256, learning_rate=10)
    assert "no better than always saying" in summary["notes"][0]
    assert "no better than always saying" in (tmp_path / "run/report.html").read_text()
