"""An entry as FHIR R4 resources: always an AuditEvent, and a Provenance if it concerns a scan's label."""

import json
import uuid
from collections.abc import Iterator
from typing import Any

from octfl.audit.entries import Entry
from octfl.common.text import printable

Json = dict[str, Any]
_HL7 = "http://terminology.hl7.org/CodeSystem/"
_DICOM = "http://dicom.nema.org/resources/ontology/DCM"
_PATIENT_RECORD = {"system": _DICOM, "code": "110110", "display": "Patient Record"}
_APPLICATION = {"system": _DICOM, "code": "110100", "display": "Application Activity"}
_AUTHENTICATION = {"system": _DICOM, "code": "110114", "display": "User Authentication"}
_OPERATIONS = {"C": "CREATE", "U": "UPDATE", "D": "DELETE"}
_DETAILS = ("seq", "hash", "prev", "run", "round", "image", "old", "new", "scores", "model", "detail")


def _text(value: object) -> str:
    """Make text fit for FHIR, which allows neither an empty string nor control characters."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text) if text.strip() else json.dumps(text)


def _reference(kind: str, value: str) -> Json:
    return {"identifier": {"system": f"urn:octfl:{kind}", "value": _text(value)}}


def _action(entry: Entry) -> str:
    """Choose FHIR's action code: create, update or delete a label; or execute, for what changes none."""
    if entry["scan"] is None or entry["action"] in ("propose", "suspect", "grade", "refer", "retract"):
        return "E"
    if entry["action"] == "import" and entry["old"] is None and not entry["detail"]:
        return "C"
    if entry["action"] == "withdraw" and entry["old"] == entry["new"]:
        return "E"
    return "D" if entry["action"] == "remove" else "U"


def _action_coding(entry: Entry) -> Json:
    return {"system": "urn:octfl:action", "code": entry["action"]}


def _who(entry: Entry) -> Json:
    return {"type": "Practitioner" if entry["actor_type"] == "person" else "Device", "display": _text(entry["actor"])}


def _site(entry: Entry) -> Json:
    return {"type": "Organization", "display": _text(entry["site"])}


def _subject(entry: Entry) -> Json:
    if entry["scan"] is None:
        return _reference("run", entry["run"]) if entry["run"] else _reference("log", entry["site"])
    scan = _reference("scan", entry["scan"])
    if entry.get("file"):
        scan["display"] = _text(entry["file"])
    return scan


def _event_type(entry: Entry) -> Json:
    if entry["action"] in ("sign_in", "sign_in_failed", "sign_out"):
        return _AUTHENTICATION
    return _PATIENT_RECORD if entry["scan"] else _APPLICATION


def _audit_event(entry: Entry) -> Json:
    details = [{"type": name, "valueString": _text(entry[name])} for name in _DETAILS if entry[name] not in (None, {})]
    return {
        "resourceType": "AuditEvent",
        "type": _event_type(entry),
        "subtype": [_action_coding(entry)],
        "action": _action(entry),
        "recorded": entry["time"],
        "outcome": "4" if entry["action"] == "sign_in_failed" else "0",
        **({"purposeOfEvent": [{"text": _text(entry["reason"])}]} if entry["reason"] else {}),
        "agent": [{"who": _who(entry), "requestor": True}],
        "source": {"site": _text(entry["site"]), "observer": {"type": "Device", "display": "octfl"}},
        "entity": [{"what": _subject(entry), "detail": details}],
    }


def _provenance(entry: Entry, event_url: str) -> Json:
    operation = _OPERATIONS.get(_action(entry))
    codes = [{"system": _HL7 + "v3-DataOperation", "code": operation}] if operation else []
    role = "verifier" if entry["action"] in ("accept", "keep") else "author"
    sources = [{"reference": event_url}, *(_reference(name, entry[name]) for name in ("image", "model") if entry[name])]
    return {
        "resourceType": "Provenance",
        "target": [_subject(entry)],
        "recorded": entry["time"],
        **({"reason": [{"text": _text(entry["reason"])}]} if entry["reason"] else {}),
        "activity": {
            "coding": [*codes, _action_coding(entry)],
            "text": _text(f"{entry['action']}: {entry['old'] or '(none)'} -> {entry['new'] or '(none)'}"),
        },
        "agent": [
            {
                "type": {"coding": [{"system": _HL7 + "provenance-participant-type", "code": role}]},
                "who": _who(entry),
                "onBehalfOf": _site(entry),
            }
        ],
        "entity": [{"role": "source", "what": what} for what in sources],
    }


def _bundled(entry: Entry, resource: Json) -> Json:
    name = uuid.uuid5(uuid.NAMESPACE_URL, f"urn:octfl:{resource['resourceType']}:{entry['hash']}")
    return {"fullUrl": name.urn, "resource": resource | {"id": str(name)}}


def bundle_entries(entry: Entry) -> Iterator[Json]:
    """Build a Bundle's items for one entry. Their ids come from its hash, so a second export repeats them."""
    event = _bundled(entry, _audit_event(entry))
    yield event
    if entry["scan"]:
        yield _bundled(entry, _provenance(entry, event["fullUrl"]))
