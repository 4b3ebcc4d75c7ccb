from types import SimpleNamespace

import pytest
from nvflare.fuel.flare_api.api_spec import NoConnection

from octfl.flare.admin import _follow


def unanswered(*arguments):
    raise NoConnection


def test_a_job_is_followed_past_a_late_progress_report_but_not_past_a_lost_server():
    statuses = ["FINISHED:COMPLETED", "RUNNING"]
    session = SimpleNamespace(get_job_meta=lambda job: {"status": statuses.pop()}, show_stats=unanswered)
    assert _follow(session, "job") == {"status": "FINISHED:COMPLETED"}

    session.get_job_meta = unanswered
    with pytest.raises(NoConnection):
        _follow(session, "job")
