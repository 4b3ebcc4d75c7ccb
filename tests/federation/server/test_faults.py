"""Real sites and a real coordinator, with a network between them that loses or spoils messages."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import octfl
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import decode, encode
from tests.support import fingerprint, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
SIR = {"method": "oct-fedsir", "rounds": 3, "stage1_epochs": 2}


class Crash(BaseException):
    pass


def at(message):
    request = decode(message, Request)
    return request.round, request.step


def history(run, site):
    return [
        (e["round"], e["action"], e["file"], e["old"], e["new"])
        for e in octfl.audit_entries(run / "sites" / site)
        if e["scan"]
    ]


@pytest.fixture(scope="module")
def unbroken(federation, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    summary = run_over_network(federation, run, **SIR)
    (noisy,) = (name for name, site in summary["sites"].items() if site["flagged"])
    assert summary["sites"][noisy]["edits"] > 0
    return run, noisy


@pytest.mark.parametrize("moment", [(2, "relabel_scans"), (3, "train_distilling")])
@pytest.mark.slow
def test_a_run_that_crashes_after_a_site_has_worked_resumes_to_the_same_weights_and_log(
    moment, unbroken, federation, tmp_path
):
    whole, noisy = unbroken

    def crash(site, message, deliver):
        answer = deliver(message)
        if (site, at(message)) == (noisy, moment):
            raise Crash
        return answer

    with pytest.raises(Crash):
        run_over_network(federation, tmp_path / "run", fault=crash, **SIR)
    assert len(lines(tmp_path / "run/metrics.jsonl")) == moment[0] - 1
    assert len(list(tmp_path.glob(f"run/sites/{noisy}/runs/run/round-*"))) == 2
    run_over_network(federation, tmp_path / "run", **SIR)

    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()
    assert history(tmp_path / "run", noisy) == history(whole, noisy)
    assert octfl.verify_audit(tmp_path / "run/sites" / noisy, heads=tmp_path / "run/audit-heads.jsonl").heads > 1


@pytest.mark.slow
def test_a_site_that_misses_the_last_refresh_is_named_comes_back_and_gets_it_later(unbroken, federation, tmp_path):
    _, noisy = unbroken

    def lose(site, message, deliver):
        return None if site == noisy and 2 <= at(message)[0] <= 5 else deliver(message)

    summary = run_over_network(federation, tmp_path / "run", fault=lose, **SIR | {"rounds": 7})

    assert [(m["round"], m["site"]) for m in summary["missing"]] == [(number, noisy) for number in range(2, 6)]
    metrics = lines(tmp_path / "run/metrics.jsonl")
    assert [noisy in line["site_share"] for line in metrics] == [True, False, False, False, False, True, True]
    assert summary["sites"][noisy]["edits"] > 0


@pytest.mark.parametrize(
    ("spoil", "reason"), [(lambda bias: bias * np.nan, "not finite"), (lambda bias: bias[:1], "wrong fields or shapes")]
)
def test_a_malformed_reply_is_left_out_and_reported(spoil, reason, federation, tmp_path):
    def corrupt(site, message, deliver):
        response = decode(deliver(message), Response)
        if site == "site-2" and "weights" in response.body:
            response.body["weights"]["head.bias"] = spoil(response.body["weights"]["head.bias"])
        return encode(response)

    summary = run_over_network(
        federation, tmp_path / "run", "fedavg", fault=corrupt, rounds=1, secure_aggregation=False
    )

    ((site, why),) = ((m["site"], m["reason"]) for m in summary["missing"])
    assert site == "site-2"
    assert reason in why
    assert list(lines(tmp_path / "run/metrics.jsonl")[0]["site_share"]) == ["site-1", "site-3"]


def test_below_min_sites_the_run_fails_with_the_reason(federation, tmp_path):
    refusing = {"site-1": {"allowed_methods": ["label-check"]}}
    with pytest.raises(octfl.RunError, match=r"only 2 of 3 .* site-1: its site.yaml does not allow this method"):
        run_over_network(federation, tmp_path / "run", "fedavg", site=refusing, min_sites=3)


def test_a_site_with_a_tampered_log_does_not_train(unbroken, federation, tmp_path):
    whole, noisy = unbroken
    shutil.copytree(whole / "sites", tmp_path / "states")
    log = tmp_path / "states" / noisy / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"new":"CNV"', b'"new":"DME"', 1))
    summary = run_over_network(federation, tmp_path / "next", "fedavg", states=tmp_path / "states", rounds=1)
    assert {(m["site"], "does not verify" in m["reason"]) for m in summary["missing"]} == {(noisy, True)}


def test_classes_that_a_site_lacks_are_normal_and_two_spellings_stop_the_run(federation, tmp_path):
    with pytest.raises(octfl.InputError, match=r"'cnv' \(site-2\) is another spelling of 'CNV'"):
        run_over_network(federation, tmp_path / "a", "fedavg", site={"site-2": {"spellings": {"CNV": "cnv"}}})
    renamed = {"site-2": {"spellings": {"CNV": "RVO"}}}
    summary = run_over_network(federation, tmp_path / "b", "fedavg", site=renamed, rounds=1)
    assert summary["classes"] == ["CNV", "DME", "DRUSEN", "NORMAL", "RVO"]


@pytest.mark.slow
def test_a_noisy_site_that_misses_its_corrections_is_not_reported_as_dealt_with(unbroken, federation, tmp_path):
    def lose(site, message, deliver):
        return None if (site, at(message)[1]) == (unbroken[1], "correct_labels") else deliver(message)

    site = run_over_network(federation, tmp_path / "run", "label-check", fault=lose)["sites"][unbroken[1]]
    assert (site["verdict"], site["edits"], "missed the step" in site["reason"]) == ("undetermined", 0, True)


def with_one_label_changed(federation, copy, label):
    """Copy the federation, and give site-1's first scan that label. Returns the scan's file."""
    table = shutil.copytree(federation, copy) / "site-1/labels.csv"
    header, first, *rest = table.read_text().splitlines()
    table.write_text("\n".join([header, re.sub(r",\w+,", f",{label},", first, count=1), *rest]))
    return table.parent / first.partition(",")[0]


def test_a_label_that_the_site_has_not_listed_never_leaves(federation, tmp_path):
    with_one_label_changed(federation, tmp_path / "fed", "Smith")
    site = {"all": {"classes": ["CNV", "DME", "DRUSEN", "NORMAL"]}}
    summary = run_over_network(tmp_path / "fed", tmp_path / "run", "fedavg", site=site, rounds=1)
    assert ("Smith" in str(summary), summary["missing"][0]["site"]) == (False, "site-1")


@pytest.mark.slow
def test_nothing_about_a_scan_of_a_class_too_small_to_report_is_in_the_fits_sums(federation, tmp_path):
    scan = with_one_label_changed(federation, tmp_path / "fed", "RVO")
    settings = {"check_backbone": "resnet18-lite", "classes": ["CNV", "DME", "DRUSEN", "NORMAL", "RVO"]}

    run_over_network(tmp_path / "fed", tmp_path / "first", "concord-fast", **settings)
    Image.open(scan).point(lambda value: value // 2).save(scan)
    run_over_network(tmp_path / "fed", tmp_path / "second", "concord-fast", **settings)

    first, second = (load_file(tmp_path / run / "model/model.safetensors") for run in ("first", "second"))
    for name in ("head.scale", "head.shift"):
        np.testing.assert_allclose(first[name], second[name], rtol=1e-5, atol=1e-6)
    # The site's own left-out scores use the scan, which moves the shared calibration a little.
    np.testing.assert_allclose(first["head.coefficients"], second["head.coefficients"], atol=5e-4)


def test_scans_and_source_labels_are_only_read(federation, tmp_path):
    before = fingerprint(federation)
    summary = run_over_network(federation, tmp_path / "run", "label-check")
    assert sum(site["edits"] for site in summary["sites"].values()) > 0
    assert fingerprint(federation) == before
