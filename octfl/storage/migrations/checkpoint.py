"""The coordinator's checkpoint of format 1."""

from typing import Any

from octfl.storage.migrations import model
from octfl.storage.migrations.settings import written_out


def upgrade_1_to_2(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the settings and the method's state. A run that does not say whether it is masked began before masks."""
    settings = written_out(content["settings"], content["method"])
    state = model.upgrade_state(content["state"], settings)
    if "judgements" in state:
        state = state | {"judgements": {site: _with_doubt(old) for site, old in state["judgements"].items()}}
    return {"masked": False} | content | {"settings": settings, "state": state}


def _with_doubt(judgement: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held the result of the likelihood test only among the evidence for the report."""
    return judgement | {"labels_doubted": bool(judgement["evidence"].get("table_needed"))}
