"""A verifier that follows docs/reference/audit-format.md. It shares no code or library with octfl."""

import hashlib
import io
import json
import re
import unicodedata
from decimal import Decimal


class Bad(Exception):
    """Its argument is the number of the first bad entry."""


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def number(value):
    if not abs(value) <= 2**53 - 1:
        raise ValueError(value)
    if value == int(value):
        return str(int(value))
    return format(Decimal(repr(value)), "f" if abs(value) >= 1e-6 else "e")


def rfc_8785(value):
    if isinstance(value, dict):
        keys = sorted(value, key=lambda key: key.encode("utf-16-be"))
        return "{" + ",".join(f"{rfc_8785(key)}:{rfc_8785(value[key])}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(rfc_8785, value)) + "]"
    return number(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def entry_hash(entry):
    return sha256(rfc_8785({key: value for key, value in entry.items() if key != "hash"}).encode())


def _object(line):
    def distinct(pairs):
        if len(dict(pairs)) < len(pairs):
            raise ValueError
        return dict(pairs)

    try:
        value = json.loads(line.decode(), object_pairs_hook=distinct)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _unfinished(line):
    if line.endswith(b"\n"):
        return False
    text = line.decode(errors="replace")
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except ValueError:
        return True
    return not isinstance(value, dict) or set(text[end:]) == {"\0"}


def check_chain(log, heads=()):
    """The entries in the bytes `log`."""
    entries, aside = [], []
    for line in io.BytesIO(log):
        if (entry := _object(line)) is None:
            aside += [line] if aside or line != b"\n" else []
            continue
        seq, torn = len(entries) + 1, b"".join(aside)
        try:
            stated = [entry["hash"], entry["seq"], entry["prev"]]
            sound = stated == [entry_hash(entry), seq, entries[-1]["hash"] if entries else "0" * 64]
        except (ValueError, KeyError):
            sound = False
        recovery = ("recover", {"bytes": len(torn), "sha256": sha256(torn)})
        if not sound or (torn and (entry["action"], entry["detail"]) != recovery):
            raise Bad(seq)
        if any(head["length"] == seq and head["hash"] != entry["hash"] for head in heads):
            raise Bad(seq)
        entries, aside = [*entries, entry], []
    if (aside and not _unfinished(aside[-1])) or any(head["length"] > len(entries) for head in heads):
        raise Bad(len(entries) + 1)
    return entries


def _folded(name):
    return re.sub(r"[\s_]|(?<=\w)-(?=\w)|\.$", "", unicodedata.normalize("NFKC", name).casefold())


def _last(entries, *actions):
    return {entry["scan"]: entry for entry in entries if entry["action"] in actions}


def labels_hash(entries, head):
    start = head["round_start"]
    run = entries[start - 1]["run"]
    seen = entries[:start] + [
        e for e in entries[start : head["length"]] if (e["run"], e["actor_type"]) == (run, "method")
    ]
    own = [entry for entry in seen if entry["run"] == run]
    openings = [entry for entry in own if entry["action"] == "open"]
    policy, classes = openings[-1]["detail"]["policy"], {_folded(c): c for c in openings[-1]["detail"]["classes"]}
    scans = _last(entries[: openings[0]["seq"]], "import", "remove")
    lasting = [entry for entry in seen if entry["action"] != "import" or entry["detail"].get("pixels_changed")]
    decisions = _last(lasting, "accept", "keep", "relabel", "exclude", "restore", "undo", "import")
    findings, reverted = _last(own, "edit", "propose", "suspect", "withdraw"), _last(own, "revert")

    class_map = {
        _folded(name): [_folded(c) for c in ([target] if isinstance(target, str) else target or [])]
        for name, target in openings[-1]["detail"].get("class_map", {}).items()
    }

    def decided(new, source):
        meant = class_map.get(_folded(new), [_folded(new)])
        if not meant or any(name not in classes for name in meant):
            return None
        if class_map.get(_folded(source)) == meant:
            return source
        return new if _folded(new) in class_map else classes[meant[0]]

    def label(scan):
        decision, finding = decisions.get(scan, {}).get("action"), findings.get(scan, {}).get("action")
        if decision == "restore":
            decision = decisions[scan]["detail"]["action"]
        if decision == "keep" and not openings[-1]["detail"].get("keep_is_fixed"):
            return scans[scan]["new"]
        if decision in ("keep", "relabel", "exclude") or (decision == "accept" and policy != "never"):
            return decided(decisions[scan]["new"] or "", scans[scan]["new"] or "")
        return (findings if policy == "apply" and finding == "edit" and scan not in reverted else scans)[scan]["new"]

    held = [scan for scan in sorted(scans) if scans[scan]["action"] == "import"]
    return sha256("".join(f"{scan} {scans[scan]['image']} {label(scan) or ''}\n" for scan in held).encode())
