"""A site's answer to the hello: what its octfl can do, and the little that it tells of its data."""

from collections.abc import Callable
from typing import Any

from octfl.common.errors import InputError
from octfl.data.cases import case_numbers, members
from octfl.data.records import Inventory
from octfl.federation.client.budget import require_patient_ids
from octfl.federation.client.failures import Failed
from octfl.federation.client.inventory import told_classes
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.config import SiteConfig
from octfl.federation.method import Method
from octfl.federation.protocol.features import Features, feature_names, lacking, optional_steps
from octfl.federation.protocol.messages import Greeting, Request
from octfl.federation.protocol.sums import FEATURE
from octfl.federation.settings import Settings
from octfl.storage.validation import validated

FindMethod = Callable[[str], type[Method[Any, Any]]]


def _supported(request: Request, find_method: FindMethod) -> list[str]:
    """The features that this octfl has for the request's method and settings."""
    try:
        method = find_method(request.method)
    except InputError:
        return []
    known = {name: value for name, value in request.settings.items() if name in method.settings_type.model_fields}
    declared = method._required_features(validated(method.settings_type, known, "The job"))
    return feature_names(request.method, known, declared | {FEATURE})


def confirm_features(request: Request, find_method: FindMethod) -> dict[str, Any]:
    """The body of the answer to a hello. It repeats features that the hello names, so it holds no new text."""
    needed = Features.model_validate({"features": request.body.get("features")}).features
    if needed is None:
        return {}
    supported = _supported(request, find_method)
    shared = [feature for feature in needed if feature in supported]
    body = Features(features=shared, optional_steps=optional_steps(request.body)).model_dump()
    if absent := lacking(needed, supported):
        raise Failed("version", body) from InputError(
            f"The job needs {absent}, which this site's octfl lacks. Install the coordinator's version."
        )
    return body


def greet(
    request: Request, config: SiteConfig, inventory: Inventory, settings: Settings, uses_unlabelled: bool
) -> tuple[Greeting, dict[str, bool]]:
    """The greeting, and the flags for the answer's body. A private run gets nothing that depends on patients."""
    scans, flags = inventory.scans, dict[str, bool]()
    if settings.privacy_budget:
        require_patient_ids(inventory)
        return Greeting(classes=[], samples=0), flags
    if request.body.get("features") is not None:  # release 0.1.0 expects an empty body
        if not all(scan.patient for scan in scans):
            flags["patient_ids"] = False
        if members(case_numbers(scans)):
            flags["cases"] = True
    if lack := lack_of_labels(config, inventory):
        if not request.body.get("labels_optional"):  # an earlier release's run has no place for such a site
            raise Failed("data") from InputError(lack)
        flags["lacks_labels"] = True
    if uses_unlabelled and any(scan.label is None for scan in scans):
        flags["unlabelled"] = True
    return Greeting(classes=told_classes(inventory, config), samples=len(scans)), flags
