"""Federated learning on retinal OCT when the labels can't all be trusted.

The names in `__all__`, here and in `octfl.extend`, are the public interface. Every other submodule is private, and
may change in any release.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from octfl.errors import InputError, OctflError, RunError
from octfl.startup import importing

if TYPE_CHECKING:
    from octfl.audit.decisions import decide
    from octfl.audit.export import export_audit
    from octfl.audit.revert import revert_edits
    from octfl.audit.verify import verify_audit
    from octfl.audit.views import audit_entries, export_labels
    from octfl.data.inventory.check import check_data
    from octfl.experiments.grid.bench import bench
    from octfl.experiments.simulation.demo import demo
    from octfl.experiments.simulation.simulate import simulate
    from octfl.experiments.split.federation import split_data
    from octfl.flare.admin import submit_job
    from octfl.flare.jobs import export_job
    from octfl.flare.poc import poc_down, poc_up
    from octfl.flare.provisioning import provision
    from octfl.flare.site_check import check_site
    from octfl.flare.site_setup import init_site
    from octfl.inference.export import export_model
    from octfl.inference.prediction import predict
    from octfl.methods import list_methods
    from octfl.reporting.report import write_report
    from octfl.review.server import serve_review

_HOMES = {  # imported on first use, since PyTorch takes seconds to load
    "audit_entries": "audit.views",
    "bench": "experiments.grid.bench",
    "check_data": "data.inventory.check",
    "check_site": "flare.site_check",
    "decide": "audit.decisions",
    "demo": "experiments.simulation.demo",
    "export_audit": "audit.export",
    "export_job": "flare.jobs",
    "export_labels": "audit.views",
    "export_model": "inference.export",
    "init_site": "flare.site_setup",
    "list_methods": "methods",
    "poc_down": "flare.poc",
    "poc_up": "flare.poc",
    "predict": "inference.prediction",
    "provision": "flare.provisioning",
    "revert_edits": "audit.revert",
    "serve_review": "review.server",
    "simulate": "experiments.simulation.simulate",
    "split_data": "experiments.split.federation",
    "submit_job": "flare.admin",
    "verify_audit": "audit.verify",
    "write_report": "reporting.report",
}
__all__ = [
    "InputError",
    "OctflError",
    "RunError",
    "audit_entries",
    "bench",
    "check_data",
    "check_site",
    "decide",
    "demo",
    "export_audit",
    "export_job",
    "export_labels",
    "export_model",
    "init_site",
    "list_methods",
    "poc_down",
    "poc_up",
    "predict",
    "provision",
    "revert_edits",
    "serve_review",
    "simulate",
    "split_data",
    "submit_job",
    "verify_audit",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octfl' has no attribute '{name}'")
    with importing():
        return getattr(import_module(f"octfl.{_HOMES[name]}"), name)
