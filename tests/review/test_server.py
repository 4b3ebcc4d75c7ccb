"""The guard, the command, and the index of the log."""

import socket
import subprocess
import sys

import pytest


def test_no_route_answers_without_the_token(site, tab):
    rules = list(tab.client.application.url_map.iter_rules())
    assert len(rules) > 5
    for rule in rules:
        path = rule.rule.replace("<scan>", site.ids[0]).replace("<path:filename>", "main.js")
        method = "POST" if "POST" in rule.methods else "GET"
        for wrong in ("/tokem", "/tökén", ""):
            assert tab.client.open(path.replace("/token", wrong), method=method, json={}).status_code == 403
    assert tab.client.get("/?token=token").status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # a tunnel's port
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(tab, headers, status):
    assert tab.client.get("/?token=token", headers=headers).status_code == status


def test_scans_are_served_only_by_id(site, tab):
    assert tab.picture(0).status_code == 200
    for path in (f"scans/{site.scans[0].file}/picture?run=r1", "page/../server.py"):
        assert tab.client.get(f"/token/{path}").status_code == 404


def test_the_server_needs_no_pytorch():
    code = "import sys, octfl.cli, octfl.review.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_command_explains_a_wrong_folder_and_a_port_in_use(site, cli):
    result = cli("review", site.data)
    assert (result.status, "holds no audit.jsonl" in result.err) == (2, True)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = cli("review", site.state, "--port", listener.getsockname()[1])
    assert (result.status, "Choose another --port" in result.err) == (2, True)


def alter(site):
    log = site.state / "audit.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"confidence":0.8', b'"confidence":0.7'))


def test_an_entry_altered_under_the_page_is_never_shown(site, tab):
    assert tab.case(0)["confidence"] == 0.8
    alter(site)

    assert "does not match its hash" in tab.post(f"scans/{site.ids[0]}").json["error"]


def test_an_entry_altered_between_starts_is_found(site, tab, open_tab):
    tab.queue()
    alter(site)

    assert "does not match its hash" in open_tab(site).post("queue").json["error"]


def test_a_log_restored_from_a_backup_is_read_afresh(site, tab):
    backup = (site.state / "audit.jsonl").read_bytes()
    tab.decide(1, "keep")
    assert tab.queue() == [2, 0, 3]

    (site.state / "audit.jsonl").write_bytes(backup)
    assert tab.queue() == [1, 2, 0, 3]


def test_a_write_torn_by_a_crash_stops_no_review(site, tab):
    with (site.state / "audit.jsonl").open("ab") as log:
        log.write(b'{"hash":"12')

    assert tab.decide(1, "keep").status_code == 200
    assert tab.case(1)["outcome"] == "kept"


def test_a_damaged_index_is_built_again_and_is_private(site, open_tab):
    index = site.state / "cache/review.sqlite"
    index.parent.mkdir()
    index.write_bytes(b"not a database" * 100)

    assert open_tab(site).queue() == [1, 2, 0, 3]
    assert index.stat().st_mode & 0o077 == 0
