"""Real NVFlare processes with mutual TLS, on loopback, set up as the manual says: over gRPC, one site by proxy."""

import io
import json
import re
import secrets
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from nvflare.recipe import ProdEnv

import octfl
from benchmarks.fault_drill import hit, processes_of
from octfl.flare.admin import _holds_failed_run, _wait_for_job
from octfl.flare.connection import check_server
from octfl.flare.poc import free_port
from octfl.flare.processes import marked_environment, stop_marked
from octfl.flare.session import admin_session, connected_sites
from tests.flare.waiting import wait_for
from tests.support import ROOT, TINY

pytestmark = pytest.mark.nvflare
PATIENT, FILE, FOLDER = "PLANTEDPATIENT", "PLANTEDFILE", "PLANTEDFOLDER"
SMALL = TINY | {"method": "fedavg", "backbone": "squeezenet1_1", "weights": "none"}
SITES = ("hospital-a", "hospital-b")


def plant(source, target):
    shutil.copytree(source, target)
    header, *rows = (target / "labels.csv").read_text().splitlines()
    for path in list(target.rglob("*.png")):
        path.rename(path.with_name(path.name.replace("synthetic", FILE)))
    rows = [row.replace("synthetic", FILE).replace(",0p", f",{PATIENT}") for row in rows]
    (target / "labels.csv").write_text("\n".join([header, *rows]))


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    """Debian's tinyproxy on loopback. It wants a password, and tunnels only to the port that the server will have."""
    assert shutil.which("tinyproxy"), "These tests need tinyproxy. Run 'make test', or install 'tinyproxy-bin'."
    port = free_port()
    server_port = free_port()
    config = tmp_path_factory.mktemp("proxy") / "tinyproxy.conf"
    config.write_text(f"Listen 127.0.0.1\nPort {port}\nConnectPort {server_port}\nBasicAuth site secret\nTimeout 600\n")
    with subprocess.Popen(["tinyproxy", "-d", "-c", config], stdout=subprocess.DEVNULL) as process:
        variables = {"grpc_proxy": f"http://site:secret@127.0.0.1:{port}", "no_grpc_proxy": "example.invalid"}
        yield SimpleNamespace(port=port, server_port=server_port, variables=variables)
        process.kill()


@pytest.fixture(scope="module")
def consortium(phantoms, proxy, tmp_path_factory):
    root = tmp_path_factory.mktemp("consortium")
    octfl.split_data(phantoms, out=root / "fed", sites=2, alpha=100, noisy_share=0.5, rate=0.4)
    project = (ROOT / "site_templates/project.yml").read_text().replace("8002", str(proxy.server_port))
    (root / "project.yml").write_text(re.sub(r"(?m)^# (builders:|  - path|    args)", r"\1", project))
    kits = octfl.provision(root / "project.yml", out=root / "kits")
    for k, name in enumerate(SITES, 1):
        plant(root / f"fed/site-{k}", root / FOLDER / name)
        octfl.init_site(kits[name], data=root / FOLDER / name)
    # Only one hospital and the admin take up renewed certificates, so old and new ones must work together.
    renewed = octfl.provision(root / "project.yml", out=shutil.copytree(root / "kits", root / "renewed"), renew=True)
    for name in (SITES[0], "admin@example.org"):
        shutil.copytree(renewed[name] / "startup", kits[name] / "startup", dirs_exist_ok=True)
    mark = secrets.token_hex(8)
    direct = pytest.MonkeyPatch()
    direct.setenv("no_grpc_proxy", "localhost")  # whatever proxy this machine has
    environment = marked_environment(mark, Path(sys.executable))
    try:
        for name in ("localhost", *SITES):
            with (kits[name] / "console.log").open("wb") as output:
                own = environment | (proxy.variables if name == SITES[0] else {})
                subprocess.run([kits[name] / "startup/start.sh"], env=own, stdout=output, stderr=output, check=True)
        with admin_session(kits["admin@example.org"], timeout=120) as session:
            wait_for(lambda: len(connected_sites(session)) == 2)
        yield SimpleNamespace(root=root, kits=kits, admin=kits["admin@example.org"], environment=environment, mark=mark)
    finally:
        stop_marked(mark, grace=0)
        direct.undo()


def console(consortium, *commands):
    typed = "\n".join(["admin@example.org", *commands, "bye", ""])
    script = consortium.admin / "startup/fl_admin.sh"
    return subprocess.run(
        [script], input=typed, env=consortium.environment, capture_output=True, text=True, timeout=120
    ).stdout


def contents(content):
    """Bytes, and whatever archives among them hold."""
    yield content
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for name in archive.namelist():
                yield from contents(archive.read(name))


def test_a_shipped_job_runs_from_the_stock_console_and_the_logs_verify(consortium, cli):
    shutil.copytree(ROOT / "jobs/label-check", consortium.admin / "transfer/label-check")
    job = console(consortium, "submit_job label-check").partition("Submitted job: ")[2].split()[0]
    with admin_session(consortium.admin) as session:
        assert session.wait_for_job(job, timeout=300, poll_interval=0.5)["status"] == "FINISHED:COMPLETED"
    shell = console(consortium, f"download_job {job}", "cat hospital-a log.txt")

    run = consortium.admin / "transfer" / job / "workspace/run"
    sites = json.loads((run / "summary.json").read_text())["sites"].values()
    assert sorted((site["verdict"], site["edits"], site["proposals"] > 0) for site in sites) == [
        ("clean", 0, False),
        ("noisy", 0, True),
    ]
    assert "not authorized" in shell.lower()
    for name in SITES:
        assert cli("audit", "verify", consortium.kits[name] / "state", "--heads", run / "audit-heads.jsonl").status == 0
        checked = cli("site", "check", consortium.kits[name])
        assert (checked.status, "answers, with a certificate of this project" in checked.out) == (0, True)
    assert cli("job", "resume", job, "--kit", consortium.admin).out.strip() == job  # it has finished


def remote_ports(consortium, site):
    sockets = [found for process in processes_of(consortium.mark, site) for found in process.net_connections()]
    assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} <= {"127.0.0.1"}
    return {found.raddr.port for found in sockets if found.raddr}


def test_a_site_connects_only_through_its_proxy_and_so_does_its_check(consortium, proxy, monkeypatch):
    ports = {proxy.port, proxy.server_port}
    assert [remote_ports(consortium, site) & ports for site in SITES] == [{proxy.port}, {proxy.server_port}]

    for name, value in proxy.variables.items():
        monkeypatch.setenv(name, value)
    ((status, text),) = check_server(consortium.kits[SITES[0]])
    assert (status, "answers through the proxy 127.0.0.1" in text) == ("ok", True)
    monkeypatch.setenv("grpc_proxy", proxy.variables["grpc_proxy"].replace("secret", "mistyped"))
    ((status, text),) = check_server(consortium.kits[SITES[0]])
    assert (status, "401" in text, "mistyped" in text) == ("warn", True, False)


@pytest.mark.parametrize("job", ["0e5f7c1a-3b0c-4e57-9f0e-6a1b2c3d4e5f", "0e5f", "two words"])
def test_an_unknown_job_is_bad_input(job, consortium, cli):
    result = cli("job", "status", job, "--kit", consortium.admin)
    assert (result.status, "that 'octfl job submit' printed" in result.err) == (2, True)


def test_a_job_that_carries_code_is_refused(consortium, tmp_path):
    job = octfl.export_job(out=tmp_path / "job", method="fedavg")
    (job / "app/custom").mkdir()
    (job / "app/custom/extra.py").write_text("x = 1\n")
    with pytest.raises(octfl.OctflError, match="BYOC"):
        octfl.submit_job(job, kit=consortium.admin, wait=True)


def test_a_job_that_asks_for_a_gpu_waits_while_no_site_declares_one(consortium, tmp_path):
    job = octfl.submit_job(octfl.export_job(out=tmp_path / "job", method="fedavg", gpus=1), kit=consortium.admin).job_id
    with admin_session(consortium.admin) as session:
        reasons = wait_for(lambda: session.get_job_meta(job).get("schedule_history"))
        status = octfl.job_status(job, kit=consortium.admin)
        session.abort_job(job)
        again = octfl.resume_job(job, kit=consortium.admin).job_id  # a job that never ran has no results to fetch
        session.abort_job(again)
    assert "resource" in reasons[0]
    assert (status.state, "resource" in status.reason, again == job) == ("waiting", True, False)


def test_a_site_without_the_gpu_is_named_and_the_other_rejoins_and_stops_at_an_abort(consortium, proxy, tmp_path):
    job = octfl.export_job(out=tmp_path / "job", min_sites=1, local_epochs=10**6, **SMALL)
    meta = json.loads((job / "meta.json").read_text())
    (job / "meta.json").write_text(json.dumps(meta | {"resource_spec": {SITES[1]: {"num_of_gpus": 1}}}))
    job_id = octfl.submit_job(job, kit=consortium.admin).job_id
    state = consortium.kits[SITES[0]] / "state"
    wait_for((entered := state / "runs" / job_id / "round-1.safetensors").exists)
    assert proxy.server_port not in remote_ports(consortium, SITES[0])  # nor has the job's process gone round the proxy
    assert hit(consortium.mark, SITES[0], "job process")
    killed = entered.stat().st_mtime_ns
    wait_for(lambda: entered.stat().st_mtime_ns > killed)

    with admin_session(consortium.admin) as session:
        session.abort_job(job_id)
    with pytest.raises(octfl.RunError, match="The job was stopped"):
        _wait_for_job(consortium.admin, job_id, tmp_path / "run")
    assert (_holds_failed_run(tmp_path / "run", job_id), _holds_failed_run(tmp_path / "run", "other")) == (True, False)

    assert "no free GPU" in octfl.job_status(job_id, kit=consortium.admin).missing[SITES[1]]
    assert "hospital-a is back for round 1" in (tmp_path / "run/run.log").read_text()
    (absence,) = json.loads((tmp_path / "run/progress.json").read_text())["missing"]
    assert (absence["site"], absence["reason"].startswith("it has no free GPU")) == (SITES[1], True)
    assert "hospital-b could not take part at all" in (tmp_path / "run/report.html").read_text()
    assert "aborted" in (state / "errors.log").read_text()  # it stopped by itself, before NVFlare killed it


def test_a_recipe_runs_without_a_failing_site_and_nothing_planted_reaches_the_server(consortium, tmp_path, cli):
    with (consortium.root / FOLDER / SITES[1] / "labels.csv").open("a") as table:
        table.write(f"\nx.png,CNV,p,{PATIENT}{FILE}\n")
    recipe = octfl.OctflRecipe(rounds=2, min_sites=1, holdback=0.3, **SMALL)

    job = recipe.run(ProdEnv(str(consortium.admin), login_timeout=60, username="admin@example.org")).get_job_id()
    result = cli("job", "resume", job, "--kit", consortium.admin, "--wait", "--out", tmp_path / "run")

    assert result.status == 0
    assert "hospital-b missed round 0: its scans or labels cannot be used" in result.out
    assert (tmp_path / "run/model/model.safetensors").exists()
    local = (consortium.kits[SITES[1]] / "state/errors.log").read_text()
    assert all(word in local for word in (PATIENT, FILE, FOLDER))
    files = [
        path
        for folder in (consortium.kits["localhost"], consortium.admin, tmp_path / "run")
        for path in folder.rglob("*")
    ]
    held = [part for path in files if path.is_file() for part in contents(path.read_bytes())]
    assert any(b"hospital-b" in part for part in held)
    assert not [word for word in (PATIENT, FILE, FOLDER) for part in held if word.encode() in part]
