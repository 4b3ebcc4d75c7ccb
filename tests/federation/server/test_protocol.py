"""Sites and coordinators whose octfl speaks another protocol, or lacks a method's step."""

import pytest

from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import Request, Response
from octfl.federation.protocol.records import PROTOCOL, decode, encode
from octfl.methods import find_method
from tests.support import lay_out, lines, run_over_network

pytestmark = pytest.mark.usefixtures("tiny_network")


@pytest.fixture(scope="module")
def fed(phantoms, tmp_path_factory):
    return lay_out(phantoms, tmp_path_factory.mktemp("fed"), {site: {"CNV": 3, "DME": 3} for site in "abc"})


def in_protocol(number, message):
    return message.replace(b'{"format": %d' % PROTOCOL, b'{"format": %d' % number)


def b_speaks(number):
    """A `fault` under which site b gets requests that are not in its protocol, and answers in its own."""

    def translate(site, message, deliver):
        return in_protocol(number, deliver(in_protocol(number, message))) if site == "b" else deliver(message)

    return translate


@pytest.mark.parametrize("number", [PROTOCOL - 1, PROTOCOL + 1])
def test_a_site_with_another_protocol_is_left_out_and_both_ends_are_told_to_upgrade(number, fed, tmp_path):
    run = tmp_path / "run"

    summary = run_over_network(fed, run, "fedavg", fault=b_speaks(number), rounds=1)

    reason = f"speaks protocol {number}, and the coordinator speaks protocol {PROTOCOL} (upgrade both"
    assert [(m["round"], m["site"], reason in m["reason"]) for m in summary["missing"]] == [(0, "b", True)]
    assert f"b cannot take part: it {reason}" in (run / "run.log").read_text()
    assert f"this site speaks protocol {PROTOCOL} (upgrade both" in (run / "sites/b/errors.log").read_text()
    assert not (run / "sites/b/audit.jsonl").exists()


def test_in_a_resumed_run_such_a_site_is_only_greeted(fed, tmp_path):
    run = tmp_path / "run"
    run_over_network(fed, run, "fedavg", rounds=1)
    sent = len(lines(run / "sites/b/messages.jsonl"))

    summary = run_over_network(fed, run, "fedavg", fault=b_speaks(PROTOCOL - 1), rounds=2)

    assert [(m["round"], m["site"]) for m in summary["missing"]] == [(2, "b"), (3, "b")]
    assert [list(line["fields"]) for line in lines(run / "sites/b/messages.jsonl")[sent:]] == [["failure"]] * 3


def test_a_step_that_a_site_does_not_have_is_a_matter_of_versions(fed, tmp_path):
    runtime = SiteRuntime("a", SiteConfig(data=fed / "a", state=tmp_path), find_method)
    request = Request(run="r", attempt="1", method="fedavg", settings={}, round=0, step="retired", body={})

    assert decode(runtime.handle(encode(request)), Response).failure == "version"
    assert "the step 'retired' of fedavg" in (tmp_path / "errors.log").read_text()
    assert not (tmp_path / "audit.jsonl").exists()
