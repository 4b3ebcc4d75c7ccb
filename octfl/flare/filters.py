"""NVFlare's privacy filters. They cannot read octfl's encoded messages, and would pass them on unfiltered."""

from nvflare.apis.fl_constant import FLContextKey
from nvflare.apis.fl_context import FLContext

FILTER_CHAINS = ("task_data_filters", "task_result_filters")
FILTER_REMEDY = (
    "NVFlare's filters cannot read octfl's messages, so the site refuses such jobs. Remove the filters from "
    "local/privacy.json, and set 'require_secure_aggregation' or 'epsilon_budget' in site.yaml."
)


def job_has_filters(fl_ctx: FLContext) -> bool:
    """Whether the site's `privacy.json` has any filter in this job's scope."""
    scope = fl_ctx.get_prop(FLContextKey.SCOPE_OBJECT)
    if scope is None:
        return False
    return any(filters for chain in FILTER_CHAINS for filters in getattr(scope, chain).values())
