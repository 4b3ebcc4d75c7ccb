import hashlib
import json
import resource
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import octfl
from octfl.audit.entries import Draft, Head, hashed_line
from octfl.audit.log import AuditLog
from octfl.audit.proposal import Proposal
from octfl.audit.store import LabelStore
from tests.support import lines


@pytest.fixture
def log(open_store, tmp_path):
    """A log of 4 imports, an opening, the start of a round and 2 edits, with its head beside it."""
    store = open_store()
    store.propose(Proposal(np.array([1, 2, 1, 1]), "Ödem", {"score": np.array([1.0, 0.25, 0, 0])}))
    (tmp_path / "heads.jsonl").write_text(json.dumps({"format": 1, "site": "site", **store.head._asdict()}))
    return tmp_path / "audit.jsonl"


def rewrite(log, change):
    log.write_bytes(b"".join(change(log.read_bytes().splitlines(keepends=True))))


@pytest.mark.parametrize(
    ("change", "first_bad"),
    [
        (lambda rows: [*rows[:6], rows[6].replace(b'"new":"B"', b'"new":"C"'), rows[7]], 7),
        (lambda rows: rows[:2] + rows[3:], 3),
        (lambda rows: rows[:3] + rows[2:], 4),
        (lambda rows: [rows[1], rows[0], *rows[2:]], 1),
        (lambda rows: [*rows[:3], b"junk\n", *rows[3:]], 4),
        (lambda rows: [*rows[:6], b"junk\n"], 7),
        (lambda rows: [*rows[:7], rows[7].replace(b"0.25", b"NaN")], 8),
        (lambda rows: [*rows[:7], rows[7][:-1] + b"x"], 8),
        (lambda rows: [*rows[:6], rows[6].replace(b'"new":', b'"new":"A","new":')], 7),
    ],
)
def test_verify_names_the_first_bad_entry(change, first_bad, log, cli):
    rewrite(log, change)
    result = cli("audit", "verify", log.parent)
    assert result.status == 1
    assert f"entry {first_bad} is bad" in result.err


def forged(rows):
    head = Head()
    for _ in rows:
        line, head = hashed_line(Draft("note"), "site", head)
        yield line


@pytest.mark.parametrize("change", [lambda rows: rows[:-1], lambda rows: [], forged])
def test_only_the_heads_catch_a_log_cut_short_emptied_or_rewritten(change, log, cli):
    heads = log.with_name("heads.jsonl")
    assert cli("audit", "verify", log.parent, "--heads", heads).status == 0
    rewrite(log, change)
    assert "cannot tell" in cli("audit", "verify", log.parent).out
    assert cli("audit", "verify", log.parent, "--heads", heads).status == 1


@pytest.mark.parametrize(("cut", "then"), [(40, ["recover", "open", "begin"]), (1, ["edit", "open", "begin"])])
def test_a_torn_write_is_no_tampering_and_its_bytes_stay(cut, then, log, open_store):
    log.write_bytes(torn := log.read_bytes()[:-cut])
    assert bool(octfl.verify_audit(log.parent).torn_bytes) == (cut > 1)
    open_store("r2")
    assert log.read_bytes().startswith(torn)
    assert [entry["action"] for entry in octfl.audit_entries(log.parent)][-3:] == then


@pytest.mark.parametrize("number", [float("nan"), float("inf"), 2**53, -(2**53), 1e18, 1e300])
def test_a_number_that_the_format_forbids_is_not_written(number, log):
    before = log.read_bytes()
    with pytest.raises(ValueError, match=r"representable|exceeds|beyond"):
        AuditLog(log.parent, "site", lambda entry: None).append(lambda: [Draft("note", detail={"x": [number]})])
    assert log.read_bytes() == before


def test_no_number_that_a_job_chooses_can_make_the_log_unreadable(scans, tmp_path):
    store = LabelStore(tmp_path, "site", run="r1", method="m", policy="apply", classes="ABC")
    store.open(scans, np.zeros(4, bool), {"settings": [1e-7, 1.0, 1e18, 10**20]})
    store.begin_round(1, None)
    store.propose(Proposal(np.array([1, 0, 1, 1]), "why", {"loss": np.full(4, 1e30)}))
    assert b'[1e-7,1,"1e+18","100000000000000000000"]' in (tmp_path / "audit.jsonl").read_bytes()
    assert list(octfl.audit_entries(tmp_path))[-1]["scores"] == {"loss": "1e+30"}


def test_a_newer_format_is_refused_by_name(log):
    entry = lines(log)[0] | {"format": 2}
    del entry["hash"]
    entry["hash"] = hashlib.sha256(json.dumps(entry, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    log.write_text(json.dumps(entry) + "\n")
    with pytest.raises(octfl.InputError, match="format version 2"):
        octfl.verify_audit(log.parent)


@contextmanager
def disk_full_at(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_on_a_full_disk_an_edit_is_neither_used_nor_half_written(log, open_store):
    store = open_store("r2")
    before, proposal = log.read_bytes(), Proposal(np.array([2, 2, 2, 2]), "why")
    with disk_full_at(len(before) + 700), pytest.raises(OSError, match="too large"):
        store.propose(proposal)
    assert (log.read_bytes(), store.current.tolist()) == (before, [0, 0, 1, 1])
    store.propose(proposal)
    assert [row.label for row in octfl.export_labels(log.parent)] == ["C"] * 4


WRITER = """
import sys
from pathlib import Path
from octfl.audit.entries import Draft
from octfl.audit.log import AuditLog
log = AuditLog(Path(sys.argv[1]), "site", lambda entry: None)
for i in range(5000):
    log.append(lambda: [Draft("note", reason=f"{sys.argv[2]}{i}")] * 3)
    print(f"{sys.argv[2]}{i}", flush=True)
"""


def test_two_writers_killed_at_work_lose_no_acknowledged_entry(tmp_path):
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, n], stdout=subprocess.PIPE, text=True) for n in "ab"
    ]
    acknowledged = {writer.stdout.readline().strip() for _ in range(30) for writer in writers}
    for writer in writers:
        writer.kill()
        acknowledged |= set(writer.communicate()[0].split())
    heard = []
    AuditLog(tmp_path, "site", heard.append).append(lambda: [Draft("note")])
    assert acknowledged <= {entry["reason"] for entry in heard}
    assert octfl.verify_audit(tmp_path).entries == len(heard)


DYING_WRITER = """
import resource, signal, sys
import octfl.audit.revert
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel kills the process once the file reaches the limit
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
octfl.revert_edits(sys.argv[1], run="r1", by="first", reason="a test")
"""


def test_a_kill_in_mid_write_frees_the_lock_and_the_next_writer_logs_the_recovery(log, cli):
    before = log.read_bytes()
    killed = subprocess.run([sys.executable, "-B", "-c", DYING_WRITER, log.parent, str(len(before) + 700)])
    torn = log.read_bytes()
    assert (killed.returncode, len(torn)) == (-signal.SIGXFSZ, len(before) + 700)
    result = cli("audit", "verify", log.parent, "--heads", log.with_name("heads.jsonl"))
    assert (result.status, "unfinished write" in result.out) == (0, True)

    assert octfl.revert_edits(log.parent, run="r1", by="second", reason="a test").edits == 1

    assert torn.startswith(before)
    assert log.read_bytes().startswith(torn)
    added = [(entry["action"], entry["actor"]) for entry in octfl.audit_entries(log.parent)][8:]
    assert added == [("revert", "first"), ("recover", "octfl"), ("revert", "second")]
    assert "1 recovery" in cli("audit", "verify", log.parent).out
    log.write_bytes(torn[:-1] + b"!" + log.read_bytes()[len(torn) :])
    assert "entry 10 is bad" in cli("audit", "verify", log.parent).err


def test_verification_takes_no_more_memory_for_a_longer_log(tmp_path):
    def peak(entries):
        AuditLog(tmp_path, "site", lambda entry: None).append(lambda: [Draft("note")] * entries)
        tracemalloc.start()
        try:
            octfl.verify_audit(tmp_path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports what it needs
    assert peak(100) + 20_000 > peak(3000)
