import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from nvflare.apis.fl_context import FLContextManager
from nvflare.apis.impl.job_def_manager import SimpleJobDefManager

import octfl
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.federation.server.link import DISCONNECTED, RESTARTED, STOPPED
from octfl.flare.controller import open_run
from octfl.flare.gpus import device_for, reserves_gpu
from octfl.flare.job_state import Progress, Resumption
from octfl.flare.rejoining import NO_GPU, SiteTracker
from octfl.flare.storage import KitStorage
from octfl.flare.supervisor import keep_jobs_queued
from octfl.methods.configuration import configure


def settings(**given):
    return configure("fedavg", None, given)[1]


def test_a_job_that_restarts_under_its_old_id_keeps_its_checkpoint(tmp_path):
    folder = open_run(tmp_path, "first", "fedavg", settings(), None)
    begun = Checkpoint.load(folder)
    begun.history.append(RoundRecord(round=0, seconds=1, missing={}, audit={}))
    begun.save(folder)

    for job, given in [("first", {}), ("second", {"resume_from": "first"}), ("second", {"resume_from": "first"})]:
        found = Checkpoint.load(open_run(tmp_path, job, "fedavg", settings(**given), None))
        assert (found.run, len(found.history)) == ("first", 1)


def test_a_run_without_a_checkpoint_begins_only_if_its_job_died_before_training(tmp_path):
    resuming = settings(resume_from="first")
    for note in (None, Resumption(first_job="first", progress=Progress(round=5))):
        with pytest.raises(octfl.InputError, match="has no run first"):
            open_run(tmp_path, "second", "fedavg", resuming, note)
    folder = open_run(tmp_path, "second", "fedavg", resuming, Resumption(first_job="first", progress=Progress()))
    assert Checkpoint.load(folder).run == "first"


def test_a_process_that_keeps_dying_is_restarted_ever_more_slowly_until_the_site_restarts():
    tracker, pauses, awaited = SiteTracker("login", absence=None), [], []
    for _ in range(10):
        tracker.record_outcome(STOPPED, 100)
        pauses.append(tracker.next_start - 100)
        awaited.append(tracker.status(True, 100).transient)
        tracker.record_outcome(None, 100)
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300]
    assert (awaited, tracker.process) == ([True] * 3 + [False] * 7, 10)

    tracker.record_login("another")
    assert (tracker.next_start, tracker.status(True, 100).model_dump()) == (
        0,
        {"process": 11, "absence": RESTARTED, "transient": True},
    )
    tracker.record_outcome(NO_GPU, 100)
    assert not tracker.status(True, 100).transient


def test_a_closed_connection_is_waited_for_briefly_and_keeps_its_process():
    tracker = SiteTracker("login", absence=None, wait_until=20)
    found = [tracker.status(False, 19), tracker.status(False, 21), tracker.status(True, 22)]
    assert [(s.process, s.absence, s.transient) for s in found] == [
        (0, DISCONNECTED, True),
        (0, DISCONNECTED, False),
        (0, None, False),
    ]


def test_a_new_connection_counts_only_from_its_first_heartbeat():
    tracker, before = SiteTracker("login", absence=None), time.time() - 1
    assert [tracker.record_heartbeat(heartbeat, 0) for heartbeat in (before, None, before, before + 5)] == [
        True,
        False,
        False,
        True,
    ]


def test_a_waiting_job_never_reaches_the_schedulers_limit(tmp_path):
    store = KitStorage(str(tmp_path))
    jobs = SimpleJobDefManager(uri_root="jobs")
    jobs._get_job_store = lambda fl_ctx: store
    context = FLContextManager(SimpleNamespace(), "server", "").new_context()
    job = jobs.create({"schedule_count": 9, "schedule_history": list("123456789")}, b"content", context)["job_id"]

    keep_jobs_queued(jobs, context)

    meta = jobs.get_job(job, context).meta
    assert (meta["status"], meta["schedule_count"], meta["schedule_history"]) == ("SUBMITTED", 2, ["8", "9"])


def test_a_site_takes_the_reserved_gpu_whatever_number_it_has_chosen():
    assert reserves_gpu({"resource_spec": {"@default": {"num_of_gpus": 1}}}, "a")
    assert not reserves_gpu({"resource_spec": {}}, "a")
    assert [device_for(chosen, reserved=True) for chosen in ("auto", "cuda:1", "cpu")] == ["auto", "cuda:0", "cpu"]
    assert device_for("cuda:1", reserved=False) == "cuda:1"


@pytest.mark.slow
def test_an_earlier_jobs_reservation_hides_no_gpu_from_a_later_job():
    job = "import os, octfl.flare.gpus as g; g.restore_visible_gpus(); print(os.environ['CUDA_VISIBLE_DEVICES'])"
    site = f"import os, subprocess, sys; os.environ['CUDA_VISIBLE_DEVICES'] = '3'; subprocess.run([sys.executable, '-c', {job!r}])"  # noqa: E501
    started_with = os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"}
    done = subprocess.run([sys.executable, "-c", site], env=started_with, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "2,3"
