from .audit.decisions import decide as decide
from .audit.export import export_audit as export_audit
from .audit.revert import revert_edits as revert_edits
from .audit.verify import verify_audit as verify_audit
from .audit.views import audit_entries as audit_entries
from .audit.views import export_labels as export_labels
from .data.inventory.check import check_data as check_data
from .errors import InputError as InputError
from .errors import OctflError as OctflError
from .errors import RunError as RunError
from .experiments.grid.bench import bench as bench
from .experiments.simulation.demo import demo as demo
from .experiments.simulation.simulate import simulate as simulate
from .experiments.split.federation import split_data as split_data
from .flare.admin import submit_job as submit_job
from .flare.jobs import export_job as export_job
from .flare.poc import poc_down as poc_down
from .flare.poc import poc_up as poc_up
from .flare.provisioning import provision as provision
from .flare.site_check import check_site as check_site
from .flare.site_setup import init_site as init_site
from .inference.export import export_model as export_model
from .inference.prediction import predict as predict
from .methods import list_methods as list_methods
from .reporting.report import write_report as write_report
from .review.server import serve_review as serve_review

__all__: list[str]
