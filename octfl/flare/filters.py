"""NVFlare's privacy filters. To them octfl's messages are opaque bytes, which they would let through untouched."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

from octfl.common.errors import InputError
from octfl.storage.files import read_mapping

_CHAINS = ("task_data_filters", "task_result_filters")
REMEDY = (
    "NVFlare's filters cannot read octfl's messages, so the site refuses such jobs. Remove the filters from "
    "local/privacy.json, and set 'require_secure_aggregation' or 'epsilon_budget' in site.yaml."
)


def filters_in_force(fl_ctx: FLContext) -> bool:
    """Tell whether the site's `privacy.json` has any filter in this job's scope."""
    scope = fl_ctx.get_prop(FLContextKey.SCOPE_OBJECT)
    return scope is not None and any(any(getattr(scope, chain).values()) for chain in _CHAINS)


def filter_findings(kit: Path) -> Iterator[tuple[Literal["ok", "warn", "FAIL"], str]]:
    """Say what a kit's `privacy.json`, if it has one, does to jobs. One that names no scope gets the default."""
    path = kit / "local" / "privacy.json"
    if not path.exists():
        return
    policy = read_mapping(path)
    try:
        filtered = {scope["name"]: any(scope.get(chain) for chain in _CHAINS) for scope in policy.get("scopes", [])}
        default = filtered.get(policy.get("default_scope"))
    except (TypeError, KeyError):
        raise InputError(f"{path} must list its 'scopes', each with a 'name'. See privacy.json.sample.") from None
    for name in filter(filtered.get, filtered):
        yield "FAIL" if name == policy.get("default_scope") else "warn", f"The scope '{name}' has filters. {REMEDY}"
    if filtered and default is None:
        yield "FAIL", "local/privacy.json has no 'default_scope' among its scopes, so NVFlare refuses jobs. Name one."
    elif not default:
        yield "ok", "local/privacy.json has no filter for a job in the default scope."
