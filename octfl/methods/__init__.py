"""The methods, by name: the built-in ones, and those that other packages register under `octfl.methods`.

Only `find_method` imports a built-in method's code, and with it PyTorch.
"""

from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from octfl.common.errors import InputError
from octfl.common.text import suggest
from octfl.federation.settings import Settings
from octfl.methods import settings
from octfl.methods.concord.fast.settings import FastSettings
from octfl.methods.label_check.settings import FineTuningSettings, LabelCheckSettings
from octfl.methods.published.fedsir.settings import FedSirSettings, OctFedSirSettings, StageOneSettings

if TYPE_CHECKING:
    from octfl.federation.method import Method


class _BuiltIn(NamedTuple):
    """A method's class, as `module:name` under `octfl.methods`, its settings class, and its line in `octfl methods`."""

    path: str
    settings_type: type[Settings]
    description: str


_BUILT_IN = {
    "oct-fedsir": _BuiltIn(
        "published.fedsir.server:OctFedSir",
        OctFedSirSettings,
        "Finds the noisy sites, and relabels their scans against the clean sites' classes as training goes on.",
    ),
    "concord-fast": _BuiltIn(
        "concord.fast.server:ConcordFast",
        FastSettings,
        "The label check, and its classifier as the model. One pass over the scans, and no training. Start here.",
    ),
    "concord": _BuiltIn(
        "concord.fine_tuning:Concord",
        FineTuningSettings,
        "The label check, then federated training on the corrected labels.",
    ),
    "label-check": _BuiltIn(
        "concord.fine_tuning:LabelCheck",
        LabelCheckSettings,
        "Says which sites' labels are wrong, or that none are, and corrects them. Needs no training.",
    ),
    "fedsir": _BuiltIn(
        "published.fedsir.server:FedSir",
        FedSirSettings,
        "OCT-FedSIR's forerunner, with a plainer search for the noisy sites.",
    ),
    "spectral-pruning": _BuiltIn(
        "published.fedsir.server:SpectralPruning",
        StageOneSettings,
        "Finds the noisy sites as OCT-FedSIR's paper does, and trains without them. A baseline.",
    ),
    "fedrg": _BuiltIn(
        "published.fedrg.server:FedRg",
        settings.FedRgSettings,
        "Learns features without labels first, then flags scans in the wrong clusters. It edits no label.",
    ),
    "tabasco": _BuiltIn(
        "published.tabasco.training:Tabasco",
        settings.TabascoSettings,
        "Withholds doubtful labels class by class, and learns from those scans unlabelled. For rare classes.",
    ),
    "sage": _BuiltIn(
        "published.sage:Sage",
        settings.SageSettings,
        "Trains on unlabelled scans too, by their sure predictions. For few labels; it believes every one.",
    ),
    "fedgrc": _BuiltIn(
        "published.fedgrc:FedGrc",
        settings.FedGrcSettings,
        "Aligns the classes across sites, and gives each site a head of its own. For sites that lack classes.",
    ),
    "cafedcl": _BuiltIn(
        "published.cafedcl.server:Cafedcl",
        settings.CafedclSettings,
        "Classifies by prototypes, weighting each site by its confidence in each class. For very skewed classes.",
    ),
    "fedavg": _BuiltIn(
        "baselines.fedavg:FedAvg", Settings, "Plain federated averaging, which believes every label. The baseline."
    ),
    "fedprox": _BuiltIn(
        "baselines.robust_losses:FedProx",
        settings.FedProxSettings,
        "Holds each site near the global model. A baseline for sites that differ; it believes every label.",
    ),
    "sce": _BuiltIn(
        "baselines.robust_losses:Sce",
        settings.SceSettings,
        "A loss that wrong labels sway less. Cheap protection from scattered errors, which it does not point out.",
    ),
    "rofl": _BuiltIn(
        "baselines.rofl:Rofl",
        settings.RoflSettings,
        "Drops the largest losses, and overrides labels far from their class's centroid. For noise at every site.",
    ),
    "fedcorr": _BuiltIn(
        "baselines.fedcorr.server:FedCorr",
        settings.FedCorrSettings,
        "Finds the noisy sites, relabels them with a model trained at the others, then trains everywhere.",
    ),
    "fednoro": _BuiltIn(
        "baselines.fednoro:FedNoRo",
        settings.FedNoRoSettings,
        "Finds the noisy sites, and has them lean on the global model. For skewed classes; it edits no label.",
    ),
    "fedelc": _BuiltIn(
        "baselines.fedelc:FedElc",
        settings.FedElcSettings,
        "Finds the noisy sites, where soft labels are then learnt along with the model.",
    ),
    "fedlsr": _BuiltIn(
        "baselines.robust_losses:FedLsr",
        settings.FedLsrSettings,
        "Keeps two views of a scan in agreement, so that wrong labels are not memorised. It points out none.",
    ),
    "fedned": _BuiltIn(
        "baselines.fedned:FedNed",
        settings.FedNedSettings,
        "Leaves out the models that are unsure, and learns from their mistakes. For a few sites that are very noisy.",
    ),
}


_ONLY_SUMS = (
    "concord-fast",
    "concord",
    "label-check",
    "fedavg",
    "fedprox",
    "sce",
    "fedlsr",
    "fedrg",
    "tabasco",
    "sage",
)
"""The methods that get all but their `PerSite` fields by `federation.sum`."""


def only_sums(name: str, chosen: Settings) -> bool:
    """Whether a run can use secure aggregation. Raises InputError if it cannot, and its settings demand it."""
    if name not in _ONLY_SUMS:
        why = f"{name} needs each site's own replies. Use one of {', '.join(_ONLY_SUMS)}"
    elif chosen.mahalanobis_head and "mahalanobis_head" not in chosen._unused():
        why = f"{name} with 'mahalanobis_head' needs each site's own class means. Turn that off"
    else:
        return True
    if chosen.secure_aggregation is True:
        raise InputError(f"'secure_aggregation' is true, but {why}, or set 'secure_aggregation' to auto.")
    return False


def _plugins() -> dict[str, EntryPoint]:
    """The methods of other packages. None can replace a built-in one."""
    return {point.name: point for point in entry_points(group="octfl.methods") if point.name not in _BUILT_IN}


def method_names() -> list[str]:
    """List the names of the installed methods, the built-in ones first."""
    return [*_BUILT_IN, *_plugins()]


def find_method(name: str) -> "type[Method[Any, Any]]":
    """Import the class of the method of that name."""
    if name in _BUILT_IN:
        return resolve_name(f"octfl.methods.{_BUILT_IN[name].path}")
    if name not in _plugins():
        raise InputError(f"There is no method '{name}'. {suggest(name, method_names())}")
    return _plugins()[name].load()


def find_settings(name: str) -> type[Settings]:
    """Find the settings class of the method of that name."""
    return (_BUILT_IN.get(name) or find_method(name)).settings_type


def list_methods() -> dict[str, str]:
    """Every installed method's name, and what it is for."""
    plugins = {name: (point.load().__doc__ or "").strip().split("\n")[0] for name, point in _plugins().items()}
    return {name: method.description for name, method in _BUILT_IN.items()} | plugins
