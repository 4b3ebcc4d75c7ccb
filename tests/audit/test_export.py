"""`audit show` and `audit export`."""

import csv
import io
import json
import shutil
from datetime import date, datetime
from types import SimpleNamespace

import pytest
from fhir.resources.R4B.bundle import Bundle  # R4B left AuditEvent and Provenance as they were in R4

import octfl
from tests.audit import second_verifier as second
from tests.audit.history import WHO, proposal
from tests.support import lines

NAME, REASON = '=HYPERLINK("x")', "Ödem\r=1+1\x1b[2J"


@pytest.fixture
def state(open_store, tmp_path, monkeypatch):
    """Twelve entries. The clock steps back before the tenth."""

    def set_clock(moment):
        clock = SimpleNamespace(now=lambda zone: datetime.fromisoformat(moment).astimezone(zone))
        monkeypatch.setattr("octfl.audit.entries.datetime", clock)

    set_clock("2025-03-01T10:00Z")
    open_store().propose(proposal(1, 2, 1, 1))
    set_clock("2025-03-02T23:59:59.5Z")
    octfl.decide(tmp_path, "Smith-0.png", "keep", by=NAME, reason=REASON)
    set_clock("2025-03-01T09:00Z")
    octfl.revert_edits(tmp_path, entry=8, **WHO)
    set_clock("2025-03-03T00:00Z")
    open_store("r2")
    return tmp_path


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (["--scan", "./Smith-1.png"], [2, 8, 10]),
        (["--actor", "a. tester"], [10]),
        (["--actor", "nobody"], []),
        (["--run", "r2"], [11, 12]),
        (["--since", "2025-03-02", "--until", "2025-03-02"], [9]),
        (["--until", "2025-03-01T11:30+02:00"], [10]),
        (["--since", "2025-03-01 10:00", "--scan", "Smith-1.png", "--run", "r1", "--actor", "m"], [8]),
    ],
)
def test_show_and_export_filter_alike(filters, expected, state, cli):
    shown = cli("audit", "show", state, "--all", *filters).out
    assert [int(line.split()[0]) for line in shown.splitlines()] == expected
    exported = json.loads(cli("audit", "export", state, "--format", "json", *filters).out)
    assert [entry["seq"] for entry in exported["entries"]] == expected


def test_show_puts_file_names_back_and_keeps_a_reason_from_driving_the_terminal(state, cli):
    shown = cli("audit", "show", state).out.splitlines()
    assert [int(line.split()[0]) for line in shown] == [5, 7, 8, 9, 10, 11]
    assert shown[3].endswith(r"Smith-0.png  B -> A  (Ödem\r=1+1\x1b[2J)")
    assert [entry["file"] for entry in octfl.audit_entries(state, since=date(2025, 3, 2))] == [
        "Smith-0.png",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--since", "03/01/2025"], "is not a date"),
        (["--since", "2025-03-02", "--until", "2025-03-01"], "Swap them"),
        (["--scan", "Jones.png"], "knows no scan"),
        (["--run", "r9"], "r2, r1"),
        (["--format", "fihr"], "Did you mean 'fhir'"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(arguments, message, state, cli):
    result = cli("audit", "export", state, *arguments)
    assert (result.status, result.out, message in result.err) == (2, "", True)


def test_csv_keeps_peoples_text_as_text(state, cli):
    rows = list(csv.DictReader(io.StringIO(cli("audit", "export", state, "--files").out, newline="")))
    assert [row["hash"] for row in rows] == [entry["hash"] for entry in lines(state / "audit.jsonl")]
    assert (rows[8]["actor"], rows[8]["reason"], rows[8]["file"]) == ("'" + NAME, REASON, "Smith-0.png")
    assert (rows[6]["old"], rows[6]["new"], json.loads(rows[6]["scores"])) == ("A", "B", {"confidence": 0.9})


def test_the_json_export_can_be_verified_by_someone_else(state):
    assert octfl.export_audit(state, format="json", out=state / "out/log.json", files=True) == 12
    exported = json.loads((state / "out/log.json").read_bytes())
    entries = second.check_chain("".join(json.dumps(entry) + "\n" for entry in exported["entries"]).encode())
    assert entries[-1]["hash"] == octfl.verify_audit(state).hash
    assert exported["files"][entries[6]["scan"]] == {"file": "Smith-0.png", "frame": 1}


def leaves(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [leaf for child in children for leaf in leaves(child)] or [value]


def test_the_fhir_export_validates(state, cli):
    text = cli("audit", "export", state, "--format", "fhir").out
    items = Bundle.model_validate_json(text).entry
    events = {item.fullUrl: item.resource for item in items if item.resource.get_resource_type() == "AuditEvent"}
    provenances = [item.resource for item in items if item.fullUrl not in events]
    assert "".join(event.action for event in events.values()) == "CCCCEEUUUUEE"
    assert all(e.type.code and e.recorded and e.agent and e.source.observer and e.entity for e in events.values())
    assert len(provenances) == 8
    edit, keep = provenances[4], provenances[6]
    assert (edit.activity.text, edit.agent[0].who.type, keep.agent[0].who.display) == ("edit: A -> B", "Device", NAME)
    assert edit.target[0].identifier.value == lines(state / "audit.jsonl")[6]["scan"]
    assert events[keep.entity[0].what.reference].recorded == datetime.fromisoformat("2025-03-02T23:59:59.5Z")
    assert all(
        leaf is True or (isinstance(leaf, str) and leaf and leaf.isprintable()) for leaf in leaves(json.loads(text))
    )
    empty = cli("audit", "export", state, "--format", "fhir", "--actor", "nobody").out
    assert json.loads(empty) == {"resourceType": "Bundle", "type": "collection"}


@pytest.mark.parametrize("form", ["csv", "json", "fhir"])
def test_an_export_names_no_file_unless_asked_and_needs_only_the_log(form, state, cli):
    (state / "copy").mkdir()
    shutil.copy(state / "audit.jsonl", state / "copy")
    plain = cli("audit", "export", state, "--format", form).out
    assert "Smith" not in plain
    assert plain == cli("audit", "export", state / "copy", "--format", form).out
    assert "Smith-0.png" in cli("audit", "export", state, "--format", form, "--files").out
    scan = lines(state / "audit.jsonl")[0]["scan"]
    assert len(cli("audit", "show", state / "copy", "--scan", scan[:8]).out.splitlines()) == 3


def test_an_export_overwrites_nothing_and_leaves_no_file_of_a_broken_log(state, cli):
    log = state / "audit.jsonl"
    before = log.read_bytes()
    assert (cli("audit", "export", state, "--out", log).status, log.read_bytes()) == (2, before)
    log.write_bytes(before.replace(b"a test", b"a jest"))
    result = cli("audit", "export", state, "--out", state / "out/log.csv")
    assert (result.status, "entry 10 is bad" in result.err, list((state / "out").iterdir())) == (1, True, [])
