from types import SimpleNamespace

import pytest
from nvflare.fuel.flare_api.api_spec import NoConnection

from octfl.flare.admin import _current_job_of_run, _follow_job
from octfl.flare.status import deployed_sites, describe_status, status_from


def unanswered(*arguments):
    raise NoConnection


def test_a_job_is_followed_past_a_late_progress_report_until_the_session_breaks():
    statuses = ["FINISHED:COMPLETED", "RUNNING"]
    session = SimpleNamespace(get_job_meta=lambda job: {"status": statuses.pop()}, show_stats=unanswered)
    assert _follow_job(session, "job", set()) == {"status": "FINISHED:COMPLETED"}

    session.get_job_meta = unanswered
    with pytest.raises(NoConnection):
        _follow_job(session, "job", set())


def test_the_status_gives_the_round_and_each_sites_part():
    progress = {
        "round": 7,
        "rounds": 30,
        "sites": ["a", "b", "c", "d"],
        "waiting_for": ["a"],
        "left_out": {"f": "it has no free GPU"},
        "disconnected": ["c"],
        "missing": {"c": "it is not connected to the server"},
        "missed_before": {"c": "it restarted", "d": "its loss is no longer finite"},
    }
    status = status_from({"job_id": "J", "status": "RUNNING", "octfl": progress}, ["a", "b", "c", "d", "e"])
    assert describe_status(status).splitlines() == [
        "Job J is running in round 7 of 30.",
        "",
        "site  connected",
        "a     yes        working",
        "b     yes        taking part",
        "c     no         it is not connected to the server",
        "d     yes        missed the round before: its loss is no longer finite",
        "e     yes        not in this run",
        "f     no         not in this run: it has no free GPU",
    ]


@pytest.mark.parametrize(
    ("second", "third_begun", "expected"),
    [
        ("RUNNING", False, "second"),
        ("FINISHED:COMPLETED", False, "second"),
        ("FINISHED:COMPLETED", True, "third"),  # it had more rounds, and failed in one
        ("FINISHED:ABORTED", False, "third"),
    ],
)
def test_a_job_that_was_refused_does_not_hide_the_one_that_has_the_run(second, third_begun, expected):
    listed = [
        ("first", "FINISHED:ABANDONED", {}),
        ("second", second, {"run": "first", "begun": True}),  # as with 'resume_from', it has no note of the first
        ("third", "FINISHED:EXECUTION_EXCEPTION", {"run": "first", "begun": third_begun}),
        ("another", "RUNNING", {"run": "another", "begun": True}),
    ]
    jobs = {
        job: {"job_id": job, "status": status, "submit_time": time, "octfl": progress}
        for time, (job, status, progress) in enumerate(listed)
    }
    session = SimpleNamespace(get_job_meta=jobs.get, list_jobs=lambda detailed: jobs.values())
    assert {_current_job_of_run(session, job)["job_id"] for job in ("first", "second", "third")} == {expected}


def test_the_sites_of_a_job_that_died_as_it_began_are_those_that_took_it():
    assert deployed_sites({"job_deploy_detail": ["server: OK", "c: OK", "b: not authorized", "a: OK"]}) == ["a", "c"]


@pytest.mark.parametrize(
    ("meta", "connected", "first_line"),
    [
        ({"status": "SUBMITTED"}, [], "Job J waits to start: no site is connected."),
        (
            {"status": "SUBMITTED", "schedule_history": ["2026-01-02 03:04:05: connected sites (1) < min_sites (2)"]},
            ["a"],
            "Job J waits to start: connected sites (1) < min_sites (2).",
        ),
        (
            {"status": "FINISHED:ABANDONED", "octfl": {"rounds": 3}},
            [],
            "Job J stopped before training: the server stopped while it ran.",
        ),
        (
            {"status": "FINISHED:FAILED_TO_RUN", "job_deploy_detail": ["server: OK", "a: not authorized"]},
            [],
            "Job J stopped: it could not be started (a: not authorized).",
        ),
        ({"status": "FINISHED:COMPLETED", "octfl": {"round": 4, "rounds": 3}}, [], "Job J has finished."),
    ],
)
def test_the_status_says_why_a_job_does_not_run(meta, connected, first_line):
    assert describe_status(status_from({"job_id": "J", **meta}, connected)).splitlines()[0] == first_line
