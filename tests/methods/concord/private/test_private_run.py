"""Whole private runs. The noise is the system's, so each margin is many standard errors wide."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import octfl
from benchmarks.private import measured_noise
from octfl.data.phantoms import CLASSES
from octfl.federation.privacy.accounting import epsilon_against_a_site
from octfl.federation.privacy.budget import read_spending
from octfl.federation.privacy.gate import leaves
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import decode, encode
from octfl.inference.card import model_card
from octfl.methods.configuration import configure
from octfl.models.saved import load_model
from tests.conftest import write_once
from tests.support import lay_out, lines, run_over_network, without_labels

pytestmark = pytest.mark.usefixtures("unsynced")
SITES = "abcd"
PRIVATE = {"epsilon": 8, "classes": list(CLASSES), "check_backbone": "resnet18-lite", "keep_messages": True}


def run(fed, out, **changes):
    return run_over_network(fed, out, "concord-fast", **PRIVATE | changes)


def sent(state):
    paths = sorted((state / "outbox").rglob("*.safetensors"))
    return [(path.stem.rpartition("-")[2], decode(path.read_bytes(), Response)) for path in paths]


@pytest.fixture(scope="module")
def fed(phantoms, shared_folder):
    """Four sites of 32 patients, and a test set."""
    sites = {site: dict.fromkeys(CLASSES, 8) for site in (*SITES, "test")}
    return write_once(shared_folder / "private-fed", lambda out: lay_out(phantoms, out, sites))


@pytest.fixture(scope="module")
def two_sites(fed, shared_folder):
    without = shutil.ignore_patterns("c", "d")
    return write_once(shared_folder / "private-pair", lambda out: shutil.copytree(fed, out, ignore=without))


@pytest.fixture(scope="module")
def masked(fed, shared_folder):
    settings = PRIVATE | {"epsilon": 200, "threads": 1, "device": "cpu"}
    return write_once(
        shared_folder / "private-run",
        lambda out: octfl.simulate(fed, out=out, method="concord-fast", engine="local", **settings),
    )


@pytest.mark.slow
def test_a_private_run_learns_and_its_summary_holds_no_verdict_or_count(masked, fed):
    summary = json.loads((masked / "summary.json").read_text())

    assert summary["privacy"] == {
        "secure_aggregation": True,
        "epsilon": 200,
        "delta": 1e-5,
        "epsilon_against_a_site": pytest.approx(epsilon_against_a_site(200, 1e-5, 4)),
    }
    assert octfl.evaluate(masked, fed / "test")["accuracy"] == pytest.approx(summary["test"]["accuracy"])
    assert summary["test"]["accuracy"] > 0.7
    for site in summary["sites"].values():
        assert [site[key] for key in ("verdict", "edits", "proposals", "suspects", "score")] == [None] * 5
        assert abs(site["samples"] - 32) <= 4
    assert "ε = 200" in (masked / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_card_says_what_was_in_force_even_away_from_its_run(masked, two_sites, tmp_path):
    alone = shutil.copytree(masked / "model", tmp_path / "model")
    run(two_sites, tmp_path / "plain", epsilon=None, secure_aggregation=False)

    private, moved, plain = (model_card(load_model(folder), "") for folder in (masked, alone, tmp_path / "plain"))

    for words in ("Secure aggregation: in force", "Differential privacy: in force", "patients in all", "outside audit"):
        assert words in private
    assert all("ε = 200" in card and "not calibrated" in card for card in (private, moved))
    assert all(f"{layer}: not in force" in plain for layer in ("Secure aggregation", "Differential privacy"))


@pytest.mark.slow
def test_the_noise_in_the_sums_is_what_the_accountant_assumed(masked):
    assert measured_noise(masked, 200) == pytest.approx(1, abs=0.025)


@pytest.mark.slow
def test_two_sites_are_masked_and_each_adds_the_whole_noise(two_sites, tmp_path):
    privacy = run(two_sites, tmp_path / "run")["privacy"]

    assert (privacy["secure_aggregation"], privacy["epsilon_against_a_site"]) == (True, pytest.approx(8))
    assert measured_noise(tmp_path / "run", 8) == pytest.approx(2**0.5, rel=0.05)


@pytest.mark.slow
def test_heads_without_a_length_still_anchor_a_sites_log_and_labels(masked, tmp_path):
    state, heads = shutil.copytree(masked / "sites/a", tmp_path / "a"), masked / "audit-heads.jsonl"

    assert {(head["length"], head["round_start"], head["labels"]) for head in lines(heads)} == {(None,) * 3}
    verified = octfl.verify_audit(state, heads=heads, labels=True)
    assert verified.anchored == verified.entries
    assert len(octfl.export_labels(state, heads=masked / "model/model.json")) == 32

    (state / "audit.jsonl").write_bytes(b"".join((state / "audit.jsonl").read_bytes().splitlines(True)[:-1]))
    with pytest.raises(octfl.RunError, match="cut short"):
        octfl.verify_audit(state, heads=heads)


@pytest.mark.slow
def test_but_for_noised_sums_keys_and_hashes_a_site_sends_the_same_whatever_its_patients(two_sites, tmp_path):
    fed = shutil.copytree(two_sites, tmp_path / "fed")
    (fed / "c/Smith").mkdir(parents=True)  # one scan, of a class that the run lacks
    shutil.copy(next((fed / "test/CNV").iterdir()), fed / "c/Smith")
    next((fed / "b/CNV").iterdir()).rename(fed / "b/CNV/no_id.png")
    for patient in ("a/NORMAL/x-wrong", *(f"b/CNV/x-right{number}" for number in range(8))):
        shutil.copy(min((fed / "test/CNV").iterdir()), fed / f"{patient}-1.png")

    without_labels(shutil.copytree(fed / "test", fed / "d"))
    healthy, sick = (sorted((fed / "test" / kind).iterdir())[-4:] for kind in ("NORMAL", "CNV"))
    for eye in ("NORMAL/x-missed-1.tif", "CNV/x-sick-1.tif"):
        first, *others = map(Image.open, healthy[:2] + sick)
        first.save(fed / "a" / eye, save_all=True, append_images=others)

    summary = run(fed, tmp_path / "run", secure_aggregation=False, epsilon=200, min_confidence=0.6)

    def rest(site):
        dumps = ((step, dict(leaves(reply.model_dump()))) for step, reply in sent(tmp_path / "run/sites" / site))
        hashes, found = [], []
        for step, fields in dumps:
            hashes += [fields.pop("audit.hash", None)]
            key = fields.pop("greeting.key.key", "")
            noised = fields.pop("body.sum.values", None)
            found.append((step, len(key), np.shape(noised), fields, hashes.index(hashes[-1])))
        return found

    assert rest("a") == rest("b") == rest("c") == rest("d")
    assert (summary["missing"], summary["sites"]["c"]["samples"] <= 3) == ([], True)
    assert measured_noise(tmp_path / "run", 200) == pytest.approx(4**0.5, rel=0.025)
    findings = [
        (e["action"], e["file"], e["new"]) for e in octfl.audit_entries(tmp_path / "run/sites/a") if e["scores"]
    ]
    assert ("propose", "NORMAL/x-wrong-1.png", "CNV") in findings  # only proposed, though the policy is apply
    assert [finding for finding in findings if ".tif" in finding[1]] == [
        ("propose", "NORMAL/x-missed-1.tif", "CNV")
    ] * 6


@pytest.mark.slow
def test_a_repeated_step_resends_its_reply_and_the_run_is_charged_once(two_sites, tmp_path):
    def lose(site, message, deliver):
        answer, request = deliver(message), decode(message, Request)
        return None if site == "b" and request.body.get("number") == 3 else answer

    unmasked = {"site": {"all": {"epsilon_budget": 8}}, "secure_aggregation": False}  # so that replies can be compared
    with pytest.raises(octfl.RunError, match="only 1 of 2 sites"):
        run(two_sites, tmp_path / "run", fault=lose, **unmasked)
    with pytest.raises(octfl.RunError, match="keeps the settings"):
        run(two_sites, tmp_path / "run", epsilon=4, **unmasked)
    run(two_sites, tmp_path / "run", **unmasked)

    sums = [reply.body["sum"]["values"] for _, reply in sent(tmp_path / "run/sites/b") if "sum" in reply.body]
    assert len(sums) > len({values.tobytes() for values in sums}) == 33
    assert read_spending(tmp_path / "run/sites/b").epsilon() == pytest.approx(8)


@pytest.mark.slow
def test_masked_work_that_begins_again_for_a_lost_site_sums_the_same_noise(fed, tmp_path):
    lost, seen = [], {}

    def lose_once(site, message, deliver):
        answer, request = deliver(message), decode(message, Request)
        if site == "d" and request.step == "sum_gradients":  # each request is made from all the sums before it
            asked = request.body["request"]
            seen.setdefault(asked["number"], []).append(asked["coefficients"].tobytes())
            if asked["number"] == 5 and not lost:
                lost.append(site)
                return None
        return answer

    summary = run(fed, tmp_path / "run", fault=lose_once)

    assert [(len(asked), len(set(asked))) for asked in seen.values()] == [(2, 1)] * 6 + [(1, 1)] * 24
    assert (summary["missing"], read_spending(tmp_path / "run/sites/d").epsilon()) == ([], pytest.approx(8))


@pytest.mark.slow
def test_a_budget_composes_the_runs_in_the_log_and_admits_no_other_kind(two_sites, tmp_path):
    site = {"site": {"a": {"epsilon_budget": 4.6}}, "states": tmp_path / "states"}

    run(two_sites, tmp_path / "first", epsilon=3, **site)
    with pytest.raises(octfl.RunError, match="a: the job would pass its 'epsilon_budget'"):
        run(two_sites, tmp_path / "loose", epsilon=3, delta=0.01, **site)
    with pytest.raises(octfl.RunError, match=r"a: its site\.yaml has an 'epsilon_budget'"):
        run(two_sites, tmp_path / "plain", epsilon=None, **site)
    run(two_sites, tmp_path / "second", epsilon=3, **site)
    with pytest.raises(octfl.RunError, match="would pass"):
        run(two_sites, tmp_path / "third", epsilon=3, **site)

    # Two runs with σ = 1.3906 are one with 0.9833, whose ε is far below 3 + 3.
    assert read_spending(tmp_path / "states/a").epsilon() == pytest.approx(4.46, abs=0.01)
    assert "from epsilon 4.46 to" in (tmp_path / "states/a/errors.log").read_text()


def test_a_run_that_began_in_the_clear_cannot_resume_as_private(two_sites, tmp_path):
    def stop_once_open(site, message, deliver):
        answer = deliver(message)
        return answer if decode(message, Request).step == "hello" else None

    with pytest.raises(octfl.RunError, match="only 0 of 2 sites"):
        run(two_sites, tmp_path / "run", epsilon=None, fault=stop_once_open)
    with pytest.raises(octfl.RunError, match="a, b: a private run keeps the settings"):
        run(two_sites, tmp_path / "run")


def changing(step, /, **changes):
    def fault(site, message, deliver):
        request = decode(message, Request)
        return deliver(encode(request.model_copy(update=changes)) if request.step == step else message)

    return fault


@pytest.mark.parametrize(
    "fault",
    [
        changing("embed_patients", step="score_site"),
        changing("embed_patients", step="embed_scans"),
        changing("embed_patients", step="hold_encoder"),
        changing("embed_patients", step="evaluate"),
        changing("count_patients", body={"number": 1}),
        changing("count_patients", round=1),
    ],
)
def test_a_site_sends_nothing_that_the_budget_does_not_cover(fault, two_sites, tmp_path):
    with pytest.raises(octfl.RunError, match="a, b: in a private run it sends only what the budget covers"):
        run(two_sites, tmp_path / "run", fault=fault)


def test_a_private_step_gives_nothing_in_a_run_without_epsilon(two_sites, tmp_path):
    fault = changing("embed_scans", step="embed_patients", body={"weights": {}})

    with pytest.raises(octfl.RunError):
        run(two_sites, tmp_path / "run", epsilon=None, fault=fault)
    assert "without 'epsilon'" in (tmp_path / "run/sites/a/errors.log").read_text()


@pytest.mark.slow
def test_a_site_that_added_a_quarter_of_the_noise_reveals_no_sum_over_three(fed, tmp_path):
    def announce_three(site, message, deliver):
        request = decode(message, Request)
        if "sites" in request.body:
            request.body["sites"] = ["a", "b", "c"]
        return deliver(encode(request))

    with pytest.raises(octfl.RunError, match="a, b, c: it refuses a sum over so few sites"):
        run(fed, tmp_path / "run", fault=announce_three)


def test_a_site_without_patient_ids_refuses(two_sites, tmp_path):
    fed = shutil.copytree(two_sites, tmp_path / "fed")
    for number, path in enumerate(sorted((fed / "b").rglob("*.png"))):
        path.rename(path.with_name(f"{number}.png"))

    with pytest.raises(octfl.RunError, match="b: a private run needs patient ids"):
        run(fed, tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"epsilon": 8}, "List them in 'classes'"),
        ({"delta": 1e-6}, "Set 'epsilon' too"),
        (PRIVATE | {"holdback": 0.2}, "Drop 'holdback'"),
        (PRIVATE | {"epsilon": 0}, "'epsilon' cannot be 0"),
        (PRIVATE | {"delta": 0.5}, "'delta' cannot be 0.5"),
    ],
)
def test_settings_that_cannot_be_private_are_refused(settings, remedy):
    with pytest.raises(octfl.InputError, match=remedy):
        configure("concord-fast", None, settings)


def test_a_files_epsilon_is_never_dropped_for_another_method(tmp_path):
    (tmp_path / "private.yaml").write_text("method: concord-fast\nepsilon: 3\n")

    assert configure(None, tmp_path / "private.yaml", {"classes": "A, B"})[1].privacy_budget == (3, 1e-5)
    with pytest.raises(octfl.InputError, match="fedavg cannot be private"):
        configure("fedavg", tmp_path / "private.yaml", {})
