"""The methods, and the maths that they share."""

from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from octfl.errors import InputError
from octfl.text import suggest

if TYPE_CHECKING:
    from octfl.federation.method import Method

_BUILT_IN = {
    "oct-fedsir": "octfl.methods.fedsir.server:OctFedSir",
    "concord": "octfl.methods.concord:Concord",
    "label-check": "octfl.methods.concord:LabelCheck",
    "fedsir": "octfl.methods.fedsir.server:FedSir",
    "spectral-pruning": "octfl.methods.fedsir.server:SpectralPruning",
    "fedrg": "octfl.methods.fedrg.server:FedRg",
    "tabasco": "octfl.methods.tabasco.training:Tabasco",
    "fedgrc": "octfl.methods.fedgrc:FedGrc",
    "cafedcl": "octfl.methods.cafedcl.server:Cafedcl",
    "fedavg": "octfl.methods.fedavg:FedAvg",
    "fedprox": "octfl.methods.robust_losses:FedProx",
    "sce": "octfl.methods.robust_losses:Sce",
    "rofl": "octfl.methods.rofl:Rofl",
    "fedcorr": "octfl.methods.fedcorr.server:FedCorr",
    "fednoro": "octfl.methods.fednoro:FedNoRo",
    "fedelc": "octfl.methods.fedelc:FedElc",
    "fedlsr": "octfl.methods.robust_losses:FedLsr",
    "fedned": "octfl.methods.fedned:FedNed",
}


def _installed() -> dict[str, str]:
    """Ours, then those that other packages register under the entry point `octfl.methods`."""
    return _BUILT_IN | {p.name: p.value for p in entry_points(group="octfl.methods") if p.name not in _BUILT_IN}


def method_names() -> list[str]:
    """The name of every installed method."""
    return list(_installed())


def find_method(name: str) -> "type[Method[Any, Any]]":
    """The method of that name."""
    place = _BUILT_IN.get(name) or _installed().get(name)
    if place is None:
        raise InputError(f"There is no method '{name}'. {suggest(name, _installed())}")
    module, _, attribute = place.partition(":")
    return getattr(import_module(module), attribute)


def list_methods() -> dict[str, str]:
    """Every installed method's name, and what it is for."""
    return {name: (find_method(name).__doc__ or "").strip().split("\n")[0] for name in method_names()}
