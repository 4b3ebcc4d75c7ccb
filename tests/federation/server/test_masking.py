"""Secure aggregation between real sites and a real coordinator, over a network that listens, loses and repeats."""

import json
import shutil
from collections import defaultdict

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

import octfl
from octfl.data.cache.store import user_cache
from octfl.federation.client.masking import SiteMasks
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.layout import sharing_one_machine, site_folders
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import decode, encode
from octfl.federation.protocol.sums import REVEAL
from octfl.methods import find_method, method_names
from tests.support import ROOT, lay_out, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
CHECK = {"check_backbone": "resnet18-lite"}


class Crash(BaseException):
    pass


@pytest.fixture(scope="module")
def fed(phantoms, tmp_path_factory):
    sites = {name: {"CNV": count, "NORMAL": 5, "DME": 2} for name, count in zip("abcd", (5, 5, 6, 8), strict=True)}
    return lay_out(phantoms, tmp_path_factory.mktemp("fed"), sites)


class Wire:
    """A `fault` that keeps every request and answer. `act(site, request, deliver)` may stand in for the delivery."""

    def __init__(self, act=None):
        self.act, self.heard = act, []

    def __call__(self, site, message, deliver):
        def recorded(request):
            self.heard.append((site, request, response := decode(deliver(encode(request)), Response)))
            return response

        request = decode(message, Request)
        response = self.act(site, request, recorded) if self.act else recorded(request)
        return response and encode(response)

    def bodies(self, step):
        return [response.body for _, request, response in self.heard if request.step == step]

    def assert_sound(self):
        """No mask covered two values, no reply could be unmasked alone, and no step was summed over two lists."""
        replies, steps, lists, opened, own = defaultdict(set), {}, defaultdict(set), set(), set()
        for site, request, response in self.heard:
            if "masked" in response.body:
                terms = request.body["masking"]
                replies[site, terms["exchange"]].add(response.body["masked"].tobytes())
                steps[terms["exchange"]] = request.round, request.step
                if terms["listed"]:
                    lists[request.round, request.step].add(frozenset(terms["keys"]))
            elif request.step == REVEAL and not response.failure:
                lists[steps[request.body["exchange"]]].add(frozenset(request.body["sites"]))
                own.add((site, request.body["exchange"]))
                opened |= {(other, request.body["exchange"]) for other in response.body["pairs"]}
        assert {len(found) for found in [*replies.values(), *lists.values()]} == {1}
        assert not own & opened


def model(run):
    return load_file(run / "model/model.safetensors")


def assert_close(a, b):
    for name, array in model(a).items():
        if array.dtype.kind == "f":
            np.testing.assert_allclose(array, model(b)[name], rtol=1e-6, atol=1e-7)


def without(lost, step):
    return Wire(lambda site, request, deliver: None if (site, request.step) == (lost, step) else deliver(request))


@pytest.fixture(scope="module")
def plain(fed, tmp_path_factory):
    """One plain round of FedAvg with all sites, and one without d."""
    runs = tmp_path_factory.mktemp("plain")
    for name, fault in (("all", None), ("rest", without("d", "train"))):
        run_over_network(fed, runs / name, "fedavg", fault=fault, rounds=1, secure_aggregation=False)
    return runs


def test_four_sites_are_masked_by_default_and_get_the_plain_average(fed, plain, tmp_path):
    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=(wire := Wire()), rounds=1)

    assert summary["privacy"] == {"secure_aggregation": True, "epsilon": None, "delta": None}
    assert_close(tmp_path / "run", plain / "all")
    (masked,), (unmasked,) = (lines(run / "metrics.jsonl") for run in (tmp_path / "run", plain / "all"))
    assert (masked["loss"], "site_loss" in masked) == (pytest.approx(unmasked["loss"]), False)
    for body in wire.bodies("train"):
        assert (body["clear"], np.mean(body["masked"] / 2**64)) == ({}, pytest.approx(0.5, abs=0.01))
    assert "only as sums over several sites" in (tmp_path / "run/report.html").read_text()
    assert "saw each site&#39;s own weights" in (plain / "all/report.html").read_text()
    wire.assert_sound()


@pytest.mark.parametrize("worked", [False, True])
def test_a_site_lost_before_the_list_leaves_the_exact_sum_of_the_rest(worked, fed, plain, tmp_path):
    def lose(site, request, deliver):
        lost = (site, request.step) == ("d", "train")
        response = deliver(request) if worked or not lost else None
        return None if lost else response

    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=(wire := Wire(lose)), rounds=1)

    assert [(m["round"], m["site"]) for m in summary["missing"]] == [(1, "d")]
    assert [list(body["pairs"]) for body in wire.bodies(REVEAL)] == [["d"]] * 3
    assert_close(tmp_path / "run", plain / "rest")
    wire.assert_sound()


def test_a_listed_site_that_restarts_reveals_from_its_disk(fed, plain, tmp_path):
    config, asked = sharing_one_machine(site_folders(fed), tmp_path / "run/sites", user_cache(), 1)["d"], []

    def restart(site, request, deliver):
        if (site, request.step) != ("d", REVEAL):
            return deliver(request)
        asked.append(request)
        return decode(SiteRuntime("d", config, find_method).handle(encode(request)), Response) if asked[1:] else None

    assert run_over_network(fed, tmp_path / "run", "fedavg", fault=Wire(restart), rounds=1)["missing"] == []
    assert_close(tmp_path / "run", plain / "all")


def test_a_listed_site_that_never_reveals_costs_that_round_alone(fed, tmp_path):
    wire = Wire(lambda site, r, deliver: None if (site, r.round, r.step) == ("d", 1, REVEAL) else deliver(r))

    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=wire, rounds=2)

    assert "Round 1 left the model as it was" in " ".join(summary["notes"])
    assert ["loss" in line for line in lines(tmp_path / "run/metrics.jsonl")] == [False, True]
    first, second = (r.body["request"]["weights"] for s, r, _ in wire.heard if (s, r.step) == ("a", "train"))
    assert all((first[name] == second[name]).all() for name in first)
    wire.assert_sound()


@pytest.mark.parametrize("step", ["train", REVEAL])
def test_a_resumed_round_keeps_to_a_list_that_was_announced(step, fed, plain, tmp_path):
    def crash(site, request, deliver):
        response = None if (site, request.step) == ("d", "train") else deliver(request)
        if (site, request.step) == ("b", step):
            raise Crash
        return response

    with pytest.raises(Crash):
        run_over_network(fed, tmp_path / "run", "fedavg", fault=(wire := Wire(crash)), rounds=1)
    wire.act = None
    with pytest.raises(octfl.InputError, match="began with secure aggregation"):
        run_over_network(fed, tmp_path / "run", "fedavg", rounds=1, secure_aggregation=False)
    run_over_network(fed, tmp_path / "run", "fedavg", fault=wire, rounds=1, min_sites=1)

    assert_close(tmp_path / "run", plain / ("rest" if step == REVEAL else "all"))
    wire.assert_sound()


def test_a_site_holds_the_coordinator_to_the_rules(fed, tmp_path):
    said, kept = {}, {}

    def changed(request, /, **body):
        return request.model_copy(update={"body": request.body | body})

    def try_others(site, request, deliver):
        response = deliver(request)
        if (site, request.step) == ("a", "train"):
            kept["train"], kept["words"] = request, response.body["masked"]
        if (site, request.step) == ("a", REVEAL):
            train, terms = kept["train"], kept["train"].body["masking"]
            assert (deliver(train).body["masked"] == kept["words"]).all()
            shorter = {"exchange": "0" * 64, "listed": True, "keys": {s: terms["keys"][s] for s in "abc"}}
            others = {
                "one site": changed(request, sites=["a"]),
                "another list": changed(request, sites=["a", "b", "c"]),
                "a list without it": changed(request, sites=["b", "c", "d"]),
                "another list, as announced": changed(train, masking=terms | shorter),
                "another value": changed(train, request=train.body["request"] | {"logit_adjust": True}),
                "no masks": train.model_copy(update={"body": train.body["request"]}),
            }
            said.update({name: deliver(other).body for name, other in others.items()})
        return response

    run_over_network(fed, tmp_path / "run", "fedavg", fault=Wire(try_others), rounds=1)

    words = ["few sites", "other list", "other list", "other list", "used masks", "clear"]
    assert list(said.values()) == [{"refusal": word} for word in words]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("run/sites/a/runs/run/masks/*.safetensors")} == {
        0o600
    }


def test_a_wrong_seed_is_noticed(fed, tmp_path):
    def spoil(site, request, deliver):
        response = deliver(request)
        response.body |= {"own": "0" * 64} if (site, request.step) == ("b", REVEAL) else {}
        return response

    with pytest.raises(octfl.RunError, match="did not cancel"):
        run_over_network(fed, tmp_path / "run", "fedavg", fault=Wire(spoil), rounds=1)


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "no longer finite"), (1e15, "too large for a masked sum")])
def test_a_site_checks_its_own_numbers(value, reason, fed, tmp_path):
    def spoil(site, request, deliver):
        if (site, request.step) == ("d", "train"):  # training neither reads nor resets a running variance
            weights = request.body["request"]["weights"]
            name = next(name for name in weights if name.endswith("running_var"))
            weights[name] = np.full_like(weights[name], value)
        return deliver(request)

    (absence,) = run_over_network(fed, tmp_path / "run", "fedavg", fault=Wire(spoil), rounds=1)["missing"]
    assert (absence["site"], reason in absence["reason"]) == ("d", True)


def test_no_sum_is_opened_over_one_site(fed, tmp_path):
    wire = Wire(lambda site, request, deliver: None if site != "a" and request.step == "train" else deliver(request))
    with pytest.raises(octfl.RunError, match="only 1 site could take part in a sum"):
        run_over_network(fed, tmp_path / "run", "fedavg", fault=wire, secure_aggregation=True, min_sites=1)
    assert wire.bodies(REVEAL) == []


def test_two_sites_are_masked_by_default_and_told_that_each_can_work_out_the_others_part(fed, tmp_path):
    pair = shutil.copytree(fed, tmp_path / "fed", ignore=shutil.ignore_patterns("c", "d"))

    run_over_network(pair, tmp_path / "run", "fedavg", fault=(wire := Wire()), rounds=1)

    assert ["masked" in body for body in wire.bodies("train")] == [True, True]
    assert "each of the two sites can work out the other" in (tmp_path / "run/report.html").read_text()


def keyless(site, request, deliver):
    """Site d's greeting has no key."""
    response = deliver(request)
    if site == "d" and response.greeting:
        response.greeting.key = None
    return response


@pytest.mark.parametrize(
    ("settings", "act", "masked", "left_out"),
    [
        ({"min_sites": 1}, None, False, []),
        ({"min_sites": 2}, None, True, []),
        ({"mahalanobis_head": True}, None, False, []),
        ({}, keyless, True, ["d"]),
        ({"secure_aggregation": True}, keyless, True, ["d"]),
    ],
)
def test_when_a_run_is_masked(settings, act, masked, left_out, fed, tmp_path):
    wire = Wire(act)
    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=wire, rounds=1, **settings)

    assert (summary["privacy"]["secure_aggregation"], [m["site"] for m in summary["missing"]]) == (masked, left_out)
    assert {"masked" in body for body in wire.bodies("train")} == {masked}
    assert {request.settings["secure_aggregation"] for _, request, _ in wire.heard} == {masked}


@pytest.mark.parametrize("name", method_names())
def test_a_method_can_be_masked_if_it_only_sums(name):
    only_sum = "concord-fast concord label-check fedavg fedprox sce fedlsr fedrg tabasco sage evaluate"
    kind = find_method(name)
    assert kind.can_mask(kind.settings_type()) == (name in only_sum.split())


def test_a_site_that_misses_the_start_does_not_cost_the_others_their_masks(fed, tmp_path):
    summary = run_over_network(fed, tmp_path / "run", "fedavg", fault=without("d", "hello"), rounds=1)
    assert (summary["privacy"]["secure_aggregation"], list(summary["sites"])) == (True, ["a", "b", "c"])


@pytest.mark.parametrize(("method", "settings"), [("oct-fedsir", {}), ("fedavg", {"mahalanobis_head": True})])
def test_a_method_that_needs_each_sites_reply_refuses_by_name(method, settings, tmp_path):
    with pytest.raises(octfl.InputError, match=f"'secure_aggregation' is true, but {method} "):
        octfl.export_job(out=tmp_path / "job", method=method, secure_aggregation=True, **settings)


def test_a_site_can_require_it(fed, tmp_path):
    strict = {"a": {"require_secure_aggregation": True}}

    masked = run_over_network(fed, tmp_path / "masked", "fedavg", site=strict, rounds=1)
    never = run_over_network(fed, tmp_path / "never", "fedavg", site=strict, rounds=1, secure_aggregation=False)

    assert masked["missing"] == []
    assert {(m["site"], "requires secure aggregation" in m["reason"]) for m in never["missing"]} == {("a", True)}
    assert "weights" not in (tmp_path / "never/sites/a/messages.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedprox", "sce", "fedlsr", "fedrg", "tabasco", "concord"])
def test_every_method_that_only_sums_runs_masked(method, fed, tmp_path):
    settings = CHECK | {"rounds": 1} if method == "concord" else {"rounds": 3 if method == "tabasco" else 2}
    summary = run_over_network(fed, tmp_path / "run", method, fault=(wire := Wire()), holdback=0.1, **settings)

    assert (summary["privacy"]["secure_aggregation"], summary["missing"]) == (True, [])
    assert all(np.isfinite(line["loss"]) for line in lines(tmp_path / "run/metrics.jsonl"))
    assert not any("weights." in (path.read_text()) for path in tmp_path.glob("run/sites/*/messages.jsonl"))
    wire.assert_sound()


@pytest.fixture(scope="module")
def fast(fed, tmp_path_factory):
    run = tmp_path_factory.mktemp("fast") / "run"
    return run, run_over_network(fed, run, "concord-fast", fault=(wire := Wire()), **CHECK), wire


@pytest.mark.slow
def test_masks_let_a_class_count_that_every_site_has_too_few_of(fast):
    _, summary, wire = fast

    assert "DME" in summary["classes"]
    assert not any("has not learnt" in note for note in summary["notes"])
    wire.assert_sound()


@pytest.mark.slow
def test_the_coordinator_cannot_read_the_class_sums(fast):
    run, _, wire = fast
    request = next(r for _, r, _ in wire.heard if r.step == "fit_noise_models")
    classifier = request.body["request"]
    sites = [SiteMasks(site, run / "sites" / site, request.run, None) for site in "abcd"]

    opened = np.array([site.unsealed(classifier)["sums"] for site in sites])

    assert (opened == opened[0]).all()
    assert np.abs(opened).max() < 1000
    words = classifier["sums"]["words"]
    assert np.histogram(words / 2**64, 4, (0, 1))[0] / words.size == pytest.approx([0.25] * 4, abs=0.04)
    classifier["sums"]["wrapped"]["b"] = classifier["sums"]["wrapped"]["c"]
    with pytest.raises(ValueError, match="wrapped for this site"):
        sites[1].unsealed(classifier)


@pytest.mark.slow
def test_a_check_that_loses_a_listed_site_stops_and_resumes_over_the_same_list(fast, fed, tmp_path):
    wire = without("d", "sum_targets")
    with pytest.raises(octfl.RunError, match=r"could not be finished without d.* Resume the run"):
        run_over_network(fed, tmp_path / "run", "concord-fast", fault=wire, **CHECK)
    wire.act = None
    run_over_network(fed, tmp_path / "run", "concord-fast", fault=wire, **CHECK)

    assert_close(tmp_path / "run", fast[0])
    wire.assert_sound()


@pytest.mark.slow
def test_the_check_and_the_heads_fit_are_masked_even_where_training_is_not(fed, tmp_path):
    wire = Wire()
    run_over_network(fed, tmp_path / "run", "concord", fault=wire, rounds=1, secure_aggregation=False, **CHECK)

    for step, masked in {"sum_products": True, "sum_labels": True, "sum_head_targets": True, "train": False}.items():
        assert {"masked" in body for body in wire.bodies(step)} == {masked}


@pytest.mark.slow
def test_keys_are_signed_with_the_kit_and_checked_against_the_root(fed, tmp_path):
    project = yaml.safe_load((ROOT / "site_templates/project.yml").read_text())
    others = [p for p in project["participants"] if p["type"] != "client"]
    project["participants"] = others + [{"name": name, "type": "client", "org": "clinic"} for name in "abcd"]
    (tmp_path / "project.yml").write_text(json.dumps(project))
    kits, foreign = (octfl.provision(tmp_path / "project.yml", out=tmp_path / name) for name in ("kits", "foreign"))

    def run(name, kits, swap=lambda keys: None):
        configs = sharing_one_machine(site_folders(fed), tmp_path / name / "sites", user_cache(), 1)
        sites = {s: SiteRuntime(s, c, find_method, kits[s] / "startup") for s, c in configs.items()}

        def divert(site, message, deliver):
            request = decode(message, Request)
            if (site, request.step) == ("a", "train"):
                swap(request.body["masking"]["keys"])
            return sites[site].handle(encode(request))

        return run_over_network(fed, tmp_path / name, "fedavg", fault=divert, rounds=1)["missing"]

    assert run("sound", kits) == []
    swaps = {
        "not the signature of this key": lambda keys: keys["b"].update(key=keys["c"]["key"]),
        "another participant's": lambda keys: keys.update(b=keys["c"]),
        "not issued by this project's root": lambda keys: keys["b"].update(signature="", certificate=""),
    }
    for k, (why, swap) in enumerate(swaps.items()):
        assert [(m["site"], "does not trust" in m["reason"]) for m in run(f"swap-{k}", kits, swap)] == [("a", True)]
        assert why in (tmp_path / f"swap-{k}/sites/a/errors.log").read_text()
    with pytest.raises(octfl.RunError, match="a, b, c, d: it does not trust"):
        run("mixed", kits | {"d": foreign["d"]})


def test_a_site_of_one_patient_trains_and_one_without_ids_is_named(fed, tmp_path):
    fed = shutil.copytree(fed, tmp_path / "fed")
    for site, name in (("c", "scan{k}.png"), ("d", "X-77-{k}.png")):
        for k, path in enumerate(sorted((fed / site).glob("*/*"))):
            path.rename(path.with_name(name.format(k=k)))

    summary = run_over_network(fed, tmp_path / "run", "fedcorr", rounds=6)

    assert (summary["missing"], summary["sites"]["d"]["score"]) == ([], None)
    assert [name for name, site in summary["sites"].items() if site.get("patient_ids") is False] == ["c"]
    assert "At c, some or all scans had no patient id" in (tmp_path / "run/report.html").read_text()
