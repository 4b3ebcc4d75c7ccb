"""Kits from NVFlare's own `provision` and `deploy prepare`. No container is started."""

import json
import pkgutil
import shutil
import socket
import tempfile
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from nvflare.apis.fl_context import FLContext, FLContextManager
from nvflare.fuel.utils.class_utils import instantiate_class
from nvflare.lighter.prov_utils import prepare_builders
from nvflare.lighter.provision import prepare_project
from nvflare.lighter.provisioner import Provisioner
from nvflare.recipe import SimEnv
from nvflare.tool.deploy.deploy_commands import prepare_deployment
from nvflare.utils.job_launcher_utils import get_resource_manager_spec

import octfl
from octfl.federation.config import SiteConfig
from octfl.flare.executor import _start_runtime
from octfl.flare.kit_checks import policy_violations
from octfl.flare.kits import components_of, local_config
from octfl.flare.volumes import require_lasting
from tests.support import ROOT, fingerprint

BUILDERS = ["workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder"]


@pytest.fixture(scope="module")
def project():
    """The template with NVFlare's usual builders, and a loopback port that these tests hold."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        text = (ROOT / "site_templates/project.yml").read_text().replace("8002", str(held.getsockname()[1]))
        yield yaml.safe_load(text) | {"builders": [{"path": f"nvflare.lighter.impl.{name}"} for name in BUILDERS]}


@pytest.fixture(scope="module")
def provisioned(project, tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    description = json.loads(json.dumps(project))  # NVFlare changes what it is given
    Provisioner(str(root), prepare_builders(description)).provision(prepare_project(description))
    return root / "octfl/prod_00"


@pytest.fixture
def site(provisioned, tmp_path):
    return shutil.copytree(provisioned / "hospital-a", tmp_path / "hospital-a")


@pytest.fixture
def server(provisioned, tmp_path):
    return shutil.copytree(provisioned / "localhost", tmp_path / "localhost")


def failures(kit):
    return {finding.topic: finding.text for finding in octfl.check_site(kit) if finding.status == "FAIL"}


def prepared(kit, runtime, **parent):
    return prepared_with(kit, {"runtime": runtime, "parent": {"docker_image": "octfl:1", **parent}})


def prepared_with(kit, deployment):
    config = kit.with_name("deploy.yaml")
    config.write_text(yaml.safe_dump(deployment))
    prepare_deployment(Namespace(kit=str(kit), output=str(kit.with_name("prepared")), config=str(config)))
    return kit.with_name("prepared")


def declare_volumes(kit, data, state, image="octfl:1"):
    datasets = {"data": {"source": str(data), "mode": "ro"}, "state": {"source": str(state), "mode": "rw"}}
    study = {"datasets": datasets} | ({"container": {"image": image}} if image else {})
    (kit / "local/study_runtime.yaml").write_text(yaml.safe_dump({"format_version": 2, "studies": {"default": study}}))
    config = SiteConfig.read(kit / "local/site.yaml")
    paths = {"data": Path("/data/default/data"), "state": Path("/data/default/state")}
    config.model_copy(update=paths).write(kit / "local/site.yaml")


def test_init_gives_stock_kits_the_policy_of_octfls_own_and_says_so_once(site, server, project, federation, cli):
    (site.parent / "project.yml").write_text(yaml.safe_dump(project))
    ours = octfl.provision(site.parent / "project.yml", out=site.parent / "ours")
    stock = (site / "local/resources.json.default").read_bytes()
    assert len(list(policy_violations(site))) == 4

    told = cli("site", "init", site, "--data", federation / "site-1").err + cli("server", "init", server).err

    for kit in (site, server):
        for name in ("resources.json", "authorization.json"):
            assert local_config(kit, name) == local_config(ours[kit.name], name)
    for change in ("class_allow_list", "allow_log_streaming", "byoc", "shell_commands", "operate", "coordinator.yaml"):
        assert change in told
    assert (site / "local/resources.json.default.before-octfl").read_bytes() == stock
    assert not failures(site)
    before = [fingerprint(kit / "local") for kit in (site, server)]
    assert (cli("site", "init", site).err + cli("server", "init", server).err).count("already has octfl's policy") == 2
    assert before == [fingerprint(kit / "local") for kit in (site, server)]
    assert (cli("server", "init", site).status, cli("site", "init", server).status) == (2, 2)


def test_init_tightens_a_hospitals_own_files_and_keeps_its_stricter_rules(site, federation):
    permissions = {"project_admin": "none", "lead": {"submit_job": "o:consortium", "cat": "any"}}
    (site / "local/authorization.json").write_text(json.dumps({"format_version": "1.0", "permissions": permissions}))
    shutil.copy(site / "local/resources.json.default", site / "local/resources.json")
    assert any("lead can read files" in violation for violation in policy_violations(site))

    octfl.init_site(site, data=federation / "site-1")

    rights = local_config(site, "authorization.json")["permissions"]
    assert rights["lead"] == {"submit_job": "o:consortium", "cat": "none", "byoc": "none", "shell_commands": "none"}
    assert set(rights["project_admin"].values()) == {"none"}
    assert not list(policy_violations(site))
    assert not list(policy_violations(prepared(site, "docker")))  # which discards resources.json


def test_a_kit_that_cannot_be_changed_is_left_whole(site, federation):
    (site / "local/authorization.json").write_text("{}")
    before = fingerprint(site)
    with pytest.raises(octfl.InputError, match=r"authorization\.json is not laid out"):
        octfl.init_site(site, data=federation / "site-1")
    assert fingerprint(site) == before


@pytest.mark.parametrize("builders", [[{"path": "no.such.Builder"}], [{"path": f"nvflare.lighter.impl.{BUILDERS[0]}"}]])
def test_builders_that_cannot_make_kits_are_refused(builders, project, tmp_path):
    (tmp_path / "project.yml").write_text(yaml.safe_dump(project | {"builders": builders}))
    with pytest.raises(octfl.InputError, match="'builders'"):
        octfl.provision(tmp_path / "project.yml", out=tmp_path / "kits")


@pytest.mark.parametrize("memory", [0, 16])
def test_each_job_gets_a_gpu_of_its_own_or_waits(memory, site, federation, tmp_path):
    octfl.init_site(site, data=federation / "site-1")
    build = pkgutil.resolve_name(components_of(site)["resource_manager"]["path"])
    manager = build(num_of_gpus=4, mem_per_gpu_in_GiB=memory, ignore_host=True)
    meta = json.loads((octfl.export_job(out=tmp_path / "job", method="fedavg", gpus=1) / "meta.json").read_text())
    wanted = get_resource_manager_spec(meta, "hospital-a")

    def start():
        granted, token = manager.check_resources(wanted, FLContext())
        return manager.allocate_resources(wanted, token, FLContext()) if granted else {}

    held = [start() for _ in range(5)]
    assert [list(gpus) for gpus in held] == [[0], [1], [2], [3], []]
    assert manager.check_resources({}, FLContext())[0]
    manager.free_resources(held[2], "", FLContext())
    assert list(start()) == [2]


def test_a_prepared_server_stores_its_jobs_in_the_mounted_workspace(server, tmp_path, monkeypatch, caplog):
    octfl.init_server(server)
    kit = prepared(server, "k8s", workspace_mount_path=str(tmp_path / "prepared"))
    monkeypatch.chdir(kit)
    components = components_of(kit)
    components["snapshots"] = local_config(kit, "resources.json")["snapshot_persistor"]["args"]["storage"]
    store, manager, snapshots = (
        instantiate_class(components[name]["path"], components[name]["args"])
        for name in ("job_store", "job_manager", "snapshots")
    )
    context = FLContextManager(SimpleNamespace(get_component=lambda name: store), "server", "").new_context()
    manager._get_job_store = lambda fl_ctx: store

    job = manager.create({"name": "first"}, b"content", context)["job_id"]
    snapshots.create_object("/first", b"content", {})

    assert [found.job_id for found in manager.get_all_jobs(context)] == [job]
    assert (kit / "jobs-storage" / job / "data").exists()
    assert (kit / "snapshot-storage/first/data").exists()
    with pytest.raises(octfl.InputError, match="lost with the job's container"):
        require_lasting(kit / "runs", "runs", kit)
    octfl.init_server(kit)
    assert "set 'runs' to /data/default/runs" in caplog.text


def test_a_site_under_docker_needs_its_state_on_a_volume_and_is_then_checked_on_the_host(site, federation, tmp_path):
    octfl.init_site(site, data=federation / "site-1")
    kit = prepared(site, "docker")
    assert list(failures(kit)) == ["state"]
    assert "set 'state' to /data/default/state" in failures(kit)["state"]
    with pytest.raises(octfl.InputError, match="lost with the job's container"):
        _start_runtime(kit / "local", "hospital-a", {"resource_spec": {"@default": {"num_of_gpus": 1}}})
    assert not (kit / "state").exists()

    declare_volumes(kit, federation / "site-1", kit / "state")
    assert "'nvflare deploy prepare' deletes" in failures(kit)["state"]

    declare_volumes(kit, federation / "site-1", tmp_path / "volume")
    assert not failures(kit)
    assert (tmp_path / "volume/site.json").exists()

    (kit / "state").mkdir()
    (kit / "state/audit.jsonl").touch()
    (tmp_path / "volume/audit.jsonl").unlink(missing_ok=True)
    assert "Move it there" in failures(kit)["state"]


def test_a_site_under_kubernetes_passes_what_can_be_checked_outside_a_pod(site, federation):
    kit = prepared(site, "k8s")
    octfl.init_site(kit, data=federation / "site-1")
    assert list(failures(kit)) == ["state"]

    declare_volumes(kit, "scans-claim", "state-claim")

    findings = octfl.check_site(kit)
    assert [(finding.status, finding.topic) for finding in findings if finding.status != "ok"] == [
        ("warn", "data"),
        ("warn", "server"),
    ]


@pytest.mark.parametrize(
    ("launcher", "study", "lost"),
    [("apptainer", None, True), ("none", "pyxis", True), ("none", None, False), ("pyxis", "none", False)],
)
def test_state_in_the_kit_is_refused_where_slurm_has_a_sandbox(launcher, study, lost, site, federation, tmp_path):
    octfl.init_site(site, data=federation / "site-1")
    options = {"sandbox": launcher, "python_path": "/usr/bin/python3"}
    if launcher != "none":
        (tmp_path / "octfl.sif").touch()
        options["image"] = str(tmp_path / "octfl.sif")
    kit = prepared_with(site, {"runtime": "slurm", "job_launcher": options})
    if study:
        studies = {"default": {"slurm": {"sandbox": study}}}
        (kit / "local/study_runtime.yaml").write_text(yaml.safe_dump({"format_version": 2, "studies": studies}))

    with pytest.raises(octfl.InputError, match="lost with the job's container") if lost else nullcontext():
        require_lasting(kit / "state", "state", kit)
    assert list(failures(kit)) == (["state"] if lost else [])

    if launcher == "apptainer":
        declare_volumes(kit, federation / "site-1", tmp_path / "volume", image=None)
        assert not failures(kit)
        assert (tmp_path / "volume/site.json").exists()


def test_state_in_memory_or_in_a_copy_of_the_kit_is_refused(tmp_path, site):
    on_disk = tmp_path.stat().st_dev != Path("/dev/shm").stat().st_dev
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        require_lasting(Path(in_memory, "state"), "state", shutil.copytree(site, Path(in_memory, "kit")))
        if on_disk:
            with pytest.raises(octfl.InputError, match="held in memory"):
                require_lasting(Path(in_memory, "state"), "state", site)

    workspace = tmp_path / "workspace"  # as start.sh lays it out for NVFL_WORKSPACE
    shutil.copytree(site, workspace / "kit")
    (workspace / "local").symlink_to(workspace / "kit/local")
    with pytest.raises(octfl.InputError, match="deletes at each start"):
        require_lasting(workspace / "local/../state", "state", workspace)


def test_a_recipe_prepares_the_simulator_for_the_sites_that_it_has(federation, tmp_path):
    fed = shutil.copytree(federation, tmp_path / "fed")
    recipe = octfl.OctflRecipe("concord-fast", federation=fed)
    recipe.export(str(tmp_path / "jobs"), env=SimEnv(num_clients=3, workspace_root=str(tmp_path)))

    assert SiteConfig.read(tmp_path / "concord-fast/local/sites/site-2.yaml").data == fed / "site-2"
    assert fingerprint(tmp_path / "jobs/concord-fast") == fingerprint(
        octfl.export_job(out=tmp_path / "job", method="concord-fast")
    )
    with pytest.raises(octfl.InputError, match="num_clients=3"):
        recipe.run(SimEnv(num_clients=2, workspace_root=str(tmp_path)))
    with pytest.raises(octfl.InputError, match="'federation' folder"):
        octfl.OctflRecipe("fedavg").run(SimEnv(num_clients=2, workspace_root=str(tmp_path)))
    with pytest.raises(octfl.InputError, match="Choose another --workspace"):
        octfl.init_simulator(fed, workspace=tmp_path)
