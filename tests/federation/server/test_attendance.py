"""Real sites and a real coordinator, over a network whose sites can be switched off and restarted."""

import pytest

import octfl
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.protocol.messages import HELLO, Request, Response
from octfl.federation.protocol.records import decode, encode
from octfl.federation.protocol.sums import REVEAL
from octfl.federation.server.link import DISCONNECTED
from octfl.methods import find_method
from tests import support
from tests.federation.server.test_faults import Crash, history
from tests.support import lay_out, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")
CONCORD = {"method": "concord", "rounds": 3, "check_backbone": "resnet18-lite", "min_sites": 3}  # so it is masked


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def unbroken(federation, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    summary = run_over_network(federation, run, **CONCORD)
    (noisy,) = (name for name, site in summary["sites"].items() if site["flagged"])
    assert summary["privacy"]["secure_aggregation"]
    assert "targets" in {entry["action"] for entry in octfl.audit_entries(run / "sites" / noisy)}
    return run, noisy


@pytest.fixture
def power_cut(monkeypatch):
    """Has a site die after a step's work, once. It returns as a new process when it is waited for, if it `returns`."""

    def arrange(victim, moment, *, returns=True, answers=False):
        heard, down, pending = [], set(), [moment]

        class Network(support.Network):
            def __init__(self, configs, fault):
                super().__init__(configs, self.deliver)
                self.configs, self.arrived = configs, []

            def deliver(self, site, message, handle):
                if site in down:
                    return None
                request = decode(message, Request)
                heard.append((site, request.round, request.step))
                answer = handle(message)
                if site == victim and pending == [(request.round, request.step)]:
                    pending.clear()
                    down.add(site)
                    return answer if answers else None
                return answer

            def absence(self, site):
                return DISCONNECTED if site in down else None

            def await_return(self, sites, seconds):
                if returns and down:
                    self.runtimes[victim] = SiteRuntime(victim, self.configs[victim], find_method)
                    self.arrived.append(down.pop())

            def roll_call(self, roster, sites, missed):
                self.await_return(sites, 0)
                arrived, self.arrived = self.arrived, []
                return arrived

        monkeypatch.setattr(support, "Network", Network)
        return heard

    return arrange


@pytest.mark.slow
def test_lost_replies_to_the_checks_last_steps_change_nothing(unbroken, federation, tmp_path):
    whole, noisy = unbroken
    other = next(site for site in ("site-1", "site-2") if site != noisy)
    pending = [(other, "weigh_evidence"), (noisy, "correct_labels")]

    def lose_once(site, message, deliver):
        answer = deliver(message)
        if pending[:1] != [(site, decode(message, Request).step)]:
            return answer
        del pending[0]
        return None

    plain = CONCORD | {"rounds": 1, "min_sites": 2}
    summary = run_over_network(federation, tmp_path / "run", fault=lose_once, **plain)

    verdicts = [summary["sites"][site]["verdict"] for site in (other, noisy)]
    assert (pending, verdicts, summary["missing"]) == ([], ["clean", "noisy"], [])
    assert history(tmp_path / "run", noisy) == history(whole, noisy)


@pytest.mark.slow
@pytest.mark.parametrize("moment", [(0, "correct_labels"), (2, REVEAL)])
def test_a_round_that_needs_a_lost_site_is_done_again_with_its_soft_targets(
    moment, power_cut, unbroken, federation, tmp_path
):
    whole, noisy = unbroken
    power_cut(noisy, moment)

    summary = run_over_network(federation, tmp_path / "run", **CONCORD)

    assert summary["missing"] == []
    assert history(tmp_path / "run", noisy) == history(whole, noisy)
    assert weights(tmp_path / "run") == weights(whole)


def test_a_restarted_site_is_greeted_again_and_takes_part_in_the_next_round(power_cut, federation, tmp_path):
    heard = power_cut("site-2", (1, "train"))

    summary = run_over_network(federation, tmp_path / "run", "fedavg", rounds=2)

    assert summary["missing"] == [{"round": 1, "site": "site-2", "reason": DISCONNECTED}]
    assert [step for site, number, step in heard if (site, number) == ("site-2", 2)] == [HELLO, "train", REVEAL]
    top = (tmp_path / "run/report.html").read_text().partition("<main>")[2].partition('id="answers"')[0]
    assert "site-2 missed part of the run (round 1)." in top
    assert "interrupted" not in top


@pytest.mark.parametrize(("needed", "missed"), [(3, [(1, "b")]), (4, [])])
def test_a_masked_sum_waits_for_a_site_that_went_after_its_reply_only_if_it_is_needed(
    needed, missed, power_cut, phantoms, tmp_path
):
    fed = lay_out(phantoms, tmp_path / "fed", {site: {"CNV": 5, "NORMAL": 5} for site in "abcd"})
    power_cut("b", (1, "train"), answers=True)

    summary = run_over_network(fed, tmp_path / "run", "fedavg", rounds=1, min_sites=needed)

    assert summary["privacy"]["secure_aggregation"]
    assert [(absence["round"], absence["site"]) for absence in summary["missing"]] == missed
    assert ("The run waits" in (tmp_path / "run/run.log").read_text()) == (not missed)


@pytest.mark.parametrize("answer", [Response(failure="data"), Response(failure="version")])
def test_a_returning_site_whose_hello_fails_is_greeted_again_once_it_is_mended(
    answer, power_cut, federation, tmp_path, monkeypatch
):
    """Its scans are mounted late, or its octfl is too old until it has been upgraded and restarted."""
    heard = power_cut("site-2", (1, "train"))
    deliver, roll_call = support.Network.deliver, support.Network.roll_call

    def failing_in_round_2(self, site, message, handle):
        failing = (site, decode(message, Request).round) == ("site-2", 2)
        return encode(answer) if failing else deliver(self, site, message, handle)

    def upgraded_for_round_3(self, roster, sites, missed):
        upgraded = answer.failure == "version" and roster.round == 3
        return roll_call(self, roster, sites, missed) + ["site-2"] * upgraded

    monkeypatch.setattr(support.Network, "deliver", failing_in_round_2)
    monkeypatch.setattr(support.Network, "roll_call", upgraded_for_round_3)
    summary = run_over_network(federation, tmp_path / "run", "fedavg", rounds=3, secure_aggregation=False)

    assert [absence["round"] for absence in summary["missing"]] == [1, 2]
    assert [step for site, number, step in heard if (site, number) == ("site-2", 3)] == [HELLO, "train"]


def test_the_wait_for_a_needed_site_ends_at_the_deadline(power_cut, federation, tmp_path):
    power_cut("site-2", (1, "train"), returns=False)
    with pytest.raises(octfl.RunError, match=f"site-2: {DISCONNECTED}"):
        run_over_network(federation, tmp_path / "run", "fedavg", rounds=2, min_sites=3, deadline=0.2)
    assert "The run waits up to" in (tmp_path / "run/run.log").read_text()


def test_the_top_of_the_report_tells_of_an_interruption_and_not_of_more_rounds(federation, tmp_path):
    def crash(site, message, deliver):
        if decode(message, Request).round == 2:
            raise Crash
        return deliver(message)

    with pytest.raises(Crash):
        run_over_network(federation, tmp_path / "run", "fedavg", fault=crash, rounds=2)
    run_over_network(federation, tmp_path / "run", "fedavg", rounds=2)
    run_over_network(federation, tmp_path / "run", "fedavg", rounds=3)

    top = (tmp_path / "run/report.html").read_text().partition('id="answers"')[0]
    assert "The run was interrupted once (round 2), and resumed" in top
