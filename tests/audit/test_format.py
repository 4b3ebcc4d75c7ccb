"""octfl against a second verifier, which knows only the manual."""

import json
import random
import re
from contextlib import suppress

import numpy as np
import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

import octfl
from octfl.audit.canonical import read_if_canonical
from octfl.audit.entries import Draft, Head, hashed_line, parse_hashed, sha256
from octfl.audit.log import AuditLog, BrokenLog
from octfl.audit.proposal import Proposal
from tests.audit import second_verifier as second
from tests.audit.history import WHO, head_of, write_heads

NUMBERS = st.integers(1 - 2**53, 2**53 - 1) | st.floats(-1e15, 1e15) | st.floats(-9, 9).map(lambda x: round(x, 6))
VALUES = st.recursive(
    NUMBERS | st.text() | st.none(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=5
)


def test_both_write_the_worked_example_of_the_canonical_form():
    detail = {"\ufb33": 1.0, "😀": 1e-7, "a": [0.000001, -0.0, "Ödem\n\x1f\x7f"]}
    expected = '{"a":[0.000001,0,"Ödem\\n\\u001f\x7f"],"😀":1e-7,"\ufb33":1}'
    assert second.rfc_8785(detail) == expected
    assert expected.encode() in hashed_line(Draft("note", detail=detail), "site", Head())[0]


@given(st.text(), st.dictionaries(st.sampled_from(["a", "b_2", "é"]), NUMBERS), st.dictionaries(st.text(), VALUES))
def test_both_hash_any_entry_alike(reason, scores, detail):
    line, head = hashed_line(Draft("note", reason=reason, scores=scores, detail=detail), "site", Head())
    assert second.check_chain(line)[0]["hash"] == head.hash
    assert parse_hashed(line) in (None, json.loads(line))


@pytest.mark.parametrize(
    "number", ["1.0", "1.50", "-0", "-0.0", "1e-6", "0.000001", "0.00001", "1e-7", "1E3", "1e+21", "9007199254740992"]
)
def test_the_readers_shortcut_passes_only_what_the_library_would_write(number):
    line, _ = hashed_line(Draft("note", scores={"a": 0.25}), "site", Head())
    plain = b"{" + line.partition(b",")[2].rstrip()
    assert read_if_canonical(plain)
    text = plain.replace(b"0.25", number.encode())
    assert read_if_canonical(text) is None or (rfc8785.dumps(json.loads(text)) == text and float(number) < 2**53)


def verdicts(state, log, heads=None):
    (state / "audit.jsonl").write_bytes(log)
    try:
        ours = "sound", octfl.verify_audit(state, heads=heads and write_heads(state, heads)).entries
    except BrokenLog as error:
        ours = "bad", int(re.search(r"jsonl: entry (\d+)", str(error))[1])
    try:
        return ours, ("sound", len(second.check_chain(log, heads or ())))
    except second.Bad as error:
        return ours, ("bad", error.args[0])


@pytest.mark.parametrize("value", ["NaN", "Infinity", "9007199254740992", "1e+30", '1,"x":1'])
def test_both_refuse_a_forbidden_value_even_under_a_hash_that_covers_it(value, tmp_path):
    line, _ = hashed_line(Draft("note", detail={"x": 0.25}), "site", Head())

    def hashed_with(text):
        body = line.partition(b",")[2].rstrip().replace(b"0.25", text.encode())
        return b'{"hash":"%s",%s\n' % (sha256(b"{" + body).encode(), body)

    assert verdicts(tmp_path, hashed_with("9007199254740991")) == (("sound", 1),) * 2
    assert verdicts(tmp_path, hashed_with(value)) == (("bad", 1),) * 2


def damaged(log, rng):
    rows, at = log.splitlines(keepends=True), rng.randrange(len(log))
    i, j = rng.randrange(len(rows)), rng.randrange(len(rows))
    return rng.choice(
        [
            log[:at] + bytes([rng.randrange(256)]) + log[at + 1 :],
            log[:at] + log[at + rng.randrange(1, 900) :],
            log[:at] + rng.choice([b"", b"\n", b"\0\0"]),
            log[:-1] + rng.choice([b"", b"x", b"\0", b"\r\n"]),
            b"".join(rows[:i] + rows[j:]),
            b"".join([*rows[:i], rng.choice([b"\n", b"{}\n", b"[]\n", rows[j]]), *rows[i:]]),
        ]
    )


def test_both_name_the_same_first_bad_entry_after_any_damage(open_store, tmp_path):
    open_store().propose(Proposal(np.array([1, 2, 1, 1]), "Ödem 😀", {"score": np.array([1.0, 1e-6, 0, 0])}))
    with (tmp_path / "audit.jsonl").open("ab") as file:
        file.write(b'{"hash":"12')
    AuditLog(tmp_path, "site", lambda entry: None).append(lambda: [Draft("begin", detail={"x": 1e-7})])
    heads = [head_of(open_store("r2"), 1)]
    log, rng, outcomes = (tmp_path / "audit.jsonl").read_bytes(), random.Random(0), set()
    for _ in range(300):
        anchored = rng.choice([None, heads])
        ours, theirs = verdicts(tmp_path, damaged(log, rng), anchored)
        assert ours == theirs
        assert not anchored or ours[0] == "bad" or ours[1] == 12
        outcomes.add(ours)
    assert outcomes >= {("bad", number) for number in range(1, 13)} | {("sound", 12)}


def meddle(state, run, rng):
    scan, label = f"Smith-{rng.randrange(4)}.png", rng.choice("ABC")
    with suppress(octfl.InputError):
        match rng.choice(
            ["accept", "accept", "relabel", "keep", "exclude", "undo", "undo", "undo", "revert", "revert"]
        ):
            case "revert":
                octfl.revert_edits(state, run=run, scan=scan, **WHO)
            case "accept" | "relabel" as decision:
                octfl.decide(state, scan, decision, label=label, run=run, **WHO)
            case decision:
                octfl.decide(state, scan, decision, run=run, **WHO)


def test_both_rebuild_the_labels_that_each_round_used_while_runs_and_people_interleave(open_store, scans, tmp_path):
    rng, stores, heads, used = random.Random(2), {}, {}, {}
    for run, policy in enumerate(["apply", "review", "apply", "never", "apply"]):
        scans[run % 4].pixel_hash = f"{100 + run:064x}"
        stores[f"r{run}"] = open_store(f"r{run}", policy, classes="ABC" if run != 2 else "ABc")
        for _ in range(8):
            name = rng.choice(list(stores)[-2:])
            store, number = stores[name], len(heads.setdefault(name, [])) + 2
            store.begin_round(number, None)
            meddle(tmp_path, name, rng)
            store.propose(Proposal(np.array([rng.randrange(-1, 3) for _ in scans]), "why", binding=rng.random() < 0.8))
            meddle(tmp_path, name, rng)
            meddle(tmp_path, name, rng)
            heads[name].append(head_of(store, number))
            used[name, number] = [[*"ABC", ""][label] for label in store.current]

    entries = second.check_chain((tmp_path / "audit.jsonl").read_bytes())
    assert {entry["action"] for entry in entries} >= {"accept", "keep", "exclude", "undo", "revert", "withdraw"}
    for own in heads.values():
        assert [second.labels_hash(entries, head) for head in own] == [head["labels"] for head in own]
        assert octfl.verify_audit(tmp_path, heads=write_heads(tmp_path, own), labels=True).heads == len(own)
    for (run, number), labels in used.items():
        assert [(row.label or "").upper() for row in octfl.export_labels(tmp_path, run=run, round=number)] == labels
