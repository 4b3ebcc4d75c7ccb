"""`octfl site check`: whether a site is ready for jobs. It signals no process, and never logs in to the server."""

import shutil
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from octfl.audit.identity import claim_state, record_source, recorded_source
from octfl.audit.log import LOG_NAME
from octfl.audit.verify import verify_audit
from octfl.common.errors import InputError, OctflError
from octfl.common.text import counted, some
from octfl.data.inventory.check import report_on
from octfl.data.records import Inventory
from octfl.federation.client.inventory import site_inventory, told_classes
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.config import SiteConfig
from octfl.federation.privacy.budget import read_spending
from octfl.flare.connection import check_server
from octfl.flare.kit_checks import (
    Results,
    Status,
    check_certificates,
    check_filters,
    check_rights,
    declared_gpus,
    policy_violations,
    shares_gpus,
)
from octfl.flare.kits import startup_config
from octfl.flare.names import SITE_FILE
from octfl.flare.processes import require_safe_paths
from octfl.flare.volumes import (
    KUBERNETES,
    container_runtime,
    lasting_volume,
    on_host,
    require_lasting,
    volume_of,
    volume_remedy,
)
from octfl.methods import find_method
from octfl.training.device import choose_compute, gpu_count

_BYTES_PER_SCAN = 64 * 2**10  # two prepared images, features, and log entries
_SPARE_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Finding:
    """One result of `check_site`. Unless its status is `ok`, the text ends with the remedy."""

    status: Status
    topic: str
    text: str


def _failure(topic: str, error: OctflError | OSError) -> Finding:
    if isinstance(error, OSError):
        return Finding("FAIL", topic, f"{error.filename}: {error.strerror}. Check the path and its permissions.")
    return Finding("FAIL", topic, str(error))


def _findings(topic: str, results: Results) -> list[Finding]:
    """Run one check. An error ends it with a failure, and leaves the other checks to run."""
    findings = []
    try:
        for status, text in results:
            findings.append(Finding(status, topic, text))
    except (OctflError, OSError) as error:
        findings.append(_failure(topic, error))
    return findings


def _count_without_patient_id(inventory: Inventory) -> int:
    return sum(not scan.patient for scan in inventory.scans)


def _check_data(config: SiteConfig, inventory: Inventory) -> Results:
    report = report_on(inventory)
    files = ", ".join(f"{report.files[outcome]} {outcome}" for outcome in ("loaded", "skipped", "refused"))
    yield "ok", f"{report.samples} scans of {report.patients} patients. Files: {files}."
    yield "ok", " ".join(report.notes)
    if report.refused:
        yield "warn", f"To see why files were refused, run 'octfl data check DATA --reading KIT/local/{SITE_FILE}'."
    for problem in report.problems:
        yield "warn", problem
    if reason := lack_of_labels(config, inventory):
        yield "warn", f"{reason} As it is, the site takes part only in sage and concord-fast."


def _check_classes(config: SiteConfig, inventory: Inventory) -> Results:
    counts = inventory.class_counts()
    if not counts:
        yield "ok", "No scan has a label, so jobs will learn no class names."
        return
    disclosed = told_classes(inventory, config)
    listing = ", ".join(f"{name} ({counts[name]})" for name in disclosed)
    yield "ok", f"Jobs will learn these names, without the counts: {listing}."
    if config.classes is None:
        unit = "files" if _count_without_patient_id(inventory) else "patients"
        yield "warn", f"Any label that enough {unit} share would leave the site. List the right ones under 'classes'."
    withheld = [name for name in counts if name not in disclosed]
    if withheld:
        yield (
            "warn",
            f"Too few patients to name: {some(withheld)}. Unless a run has that class, its scans are not used.",
        )
    rare = ", ".join(name for name in disclosed if counts[name] < config.min_class_count)
    if rare:
        yield "warn", f"Too few scans to report on: {rare}. If that is a misspelling, map it under 'spellings'."


def _check_disk(config: SiteConfig, scans: int) -> Results:
    tempfile.TemporaryFile(dir=config.state).close()
    free = shutil.disk_usage(config.state).free
    needed = scans * _BYTES_PER_SCAN + _SPARE_BYTES
    if free < needed:
        problem = f"The state folder needs {needed // 2**20} MiB, but only {free // 2**20} MiB is free."
        yield "FAIL", f"{problem} Free some space, or move the folder."
    else:
        yield "ok", f"{free / 2**30:.1f} GiB is free for the state folder."


def _check_audit_log(kit: Path, config: SiteConfig, inventory: Inventory | None) -> Results:
    qualified_name = startup_config(kit, "client").get("client", {}).get("fqsn")
    if qualified_name:
        claim_state(config.state, qualified_name.rpartition(".")[2])  # so that a patient can withdraw before any run
        if inventory and recorded_source(config.state)[0] is None:
            record_source(config.state, inventory, config.cache_folder)
    if (config.state / LOG_NAME).exists():
        yield "ok", f"The chain of {verify_audit(config.state).entries} entries is intact."


def _check_device(kit: Path, config: SiteConfig) -> Results:
    compute = choose_compute(config.device)
    yield "ok", f"Training runs on {compute.device} in {compute.precision}."
    declared = declared_gpus(kit)
    if declared > gpu_count():
        problem = f"The kit declares {declared} GPUs, but this machine has {gpu_count()}."
        yield "FAIL", f"{problem} Correct 'num_of_gpus' in local/resources.json."
    if shares_gpus(kit):
        yield "warn", "Jobs that reserve a GPU would all get the same one. Run 'octfl site init' without --data."


def _check_policy(kit: Path, config: SiteConfig) -> Results:
    for name in config.allowed_methods or []:
        find_method(name)  # raises for an unknown name
    violations = list(policy_violations(kit))
    for violation in violations:
        yield "FAIL", f"{violation} Or run 'octfl site init' without --data."
    if not violations:
        yield "ok", f"label_edits is {config.label_edits}. No custom code, remote shell or log streaming."


def _check_privacy_budget(config: SiteConfig, inventory: Inventory | None) -> Results:
    spending = read_spending(config.state)
    spent = f"Private runs have spent {spending.epsilon():.3g}"
    if config.epsilon_budget is None:
        yield "ok", f"{spent} as an epsilon. No epsilon_budget is set."
        return
    yield "ok", f"{spent} of an epsilon_budget of {config.epsilon_budget:g}. The site joins only private runs."
    if spending.plain:
        yield "warn", f"The budget does not cover {counted(len(spending.plain), 'earlier run')} without 'epsilon'."
    if inventory is None:
        return
    without_id = _count_without_patient_id(inventory)
    if without_id:
        status: Status = "FAIL" if without_id == len(inventory.scans) else "warn"
        yield status, f"A private run cannot use {counted(without_id, 'scan')} without a patient id. Add the ids."


def _check_installation(kit: Path) -> Results:
    versions = ", ".join(f"{name} {version(name)}" for name in ("octfl", "nvflare", "torch", "monai"))
    if version("nvflare").startswith("2.9."):
        yield "ok", f"{versions}."
    else:
        yield "FAIL", f"{versions}. Install nvflare 2.9."
    if container_runtime(kit):
        return
    if Path(shutil.which("python3") or "").parent != Path(sys.executable).parent:
        yield "warn", "start.sh would run another python3. Activate this environment, or use the systemd unit."
    require_safe_paths(kit)


def _read_site_config(path: Path) -> SiteConfig:
    if not path.exists():
        raise InputError(f"{path} is missing. Run 'octfl site init'.")
    return SiteConfig.read(path)


def _as_seen_here(kit: Path, config: SiteConfig) -> SiteConfig | None:
    """Check that the state outlives a job, and return the settings with this machine's paths.

    Returns None if only the jobs' containers can reach the folders.
    """
    runtime = container_runtime(kit)
    if runtime is None:
        require_lasting(config.state, "state", kit)
        return config
    state_volume = lasting_volume(config.state, "state", kit, runtime)
    if volume_of(config.data, kit, runtime) is None:
        raise InputError(f"'data' is on no volume, so jobs would find no scans. {volume_remedy('data', 'ro')}")
    if runtime != KUBERNETES:
        paths = {name: on_host(value, kit, runtime) for name, value in config if isinstance(value, Path)}
        config = config.model_copy(update=paths)
    elif not state_volume.mount.is_dir():
        return None
    if (kit / "state" / LOG_NAME).exists() and not (config.state / LOG_NAME).exists():
        raise InputError(f"The kit has a state folder with an audit log, but {config.state} has none. Move it there.")
    return config


def _check_configured_site(kit: Path, config: SiteConfig) -> list[Finding]:
    """Run the checks that need `site.yaml`."""
    findings = _findings("policy", _check_policy(kit, config))
    try:
        local_view = _as_seen_here(kit, config)
    except (OctflError, OSError) as error:
        findings.append(_failure("state", error))
        local_view = None
    else:
        findings.append(Finding("ok", "state", "The state folder outlives a job."))
        if local_view is None:
            remedy = "To check them, run this command in a pod that mounts their claims where jobs do."
            findings.append(Finding("warn", "data", f"The scans and the state are not on this machine. {remedy}"))
    if local_view is None:
        return findings + _findings("rights", check_rights(kit, [kit]))
    findings += _check_folders(kit, local_view)
    return findings + _findings("rights", check_rights(kit, [kit, local_view.cache_folder]))


def _check_folders(kit: Path, config: SiteConfig) -> list[Finding]:
    """Run the checks that read the scans or the state."""
    inventory = None
    try:
        config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        inventory = site_inventory(config, None)
    except (OctflError, OSError) as error:
        findings = [_failure("data", error)]
    else:
        findings = _findings("data", _check_data(config, inventory))
        findings += _findings("classes", _check_classes(config, inventory))
    findings += _findings("disk", _check_disk(config, len(inventory.scans) if inventory else 0))
    findings += _findings("audit", _check_audit_log(kit, config, inventory))
    findings += _findings("device", _check_device(kit, config))
    findings += _findings("privacy", _check_privacy_budget(config, inventory))
    return findings


def check_site(kit: str | PathLike[str]) -> list[Finding]:
    """Check a hospital's settings, data, classes, disk, audit log, device, policy, rights, certificates and server."""
    kit = Path(kit)
    startup_config(kit, "client")  # raises unless it is a hospital's kit
    site_file = kit / "local" / SITE_FILE
    try:
        config = _read_site_config(site_file)
    except (OctflError, OSError) as error:
        findings = [_failure("settings", error), *_findings("rights", check_rights(kit, [kit]))]
    else:
        findings = [Finding("ok", "settings", f"Read {site_file}."), *_check_configured_site(kit, config)]
    findings += _findings("filters", check_filters(kit))
    findings += _findings("certificates", check_certificates(kit))
    findings += _findings("server", check_server(kit))
    findings += _findings("versions", _check_installation(kit))
    return findings
