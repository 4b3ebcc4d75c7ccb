"""`octfl site check`: whether a site is ready for jobs. It signals no process, and never logs in to the server."""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Literal

from cryptography import x509

from octfl.audit.identity import claim_state
from octfl.audit.log import LOG_NAME
from octfl.audit.verify import verify_audit
from octfl.common.errors import OctflError
from octfl.common.text import counted, some
from octfl.data.inventory.check import report_on
from octfl.federation.client.budget import read_spending
from octfl.federation.client.inventory import site_inventory, told_classes
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.config import SiteConfig
from octfl.flare.access import job_obstacles, try_server
from octfl.flare.filters import filter_findings
from octfl.flare.kits import declared_gpus, policy_violations, startup_config
from octfl.flare.names import SITE_FILE
from octfl.flare.processes import require_plain
from octfl.methods import find_method
from octfl.training.device import choose_compute, gpu_count

Status = Literal["ok", "warn", "FAIL"]
Results = Iterator[tuple[Status, str]]
_BYTES_PER_SCAN = 64 * 2**10  # two prepared images, features, and log entries
_SPARE_BYTES = 2**29
_RENEW_WITHIN_DAYS = 30
_RENEW = "Ask the lead for a new startup/ folder ('octfl provision --renew')."


@dataclass(frozen=True)
class Finding:
    """One result of `check_site`. Unless its status is `ok`, the text ends with the remedy."""

    status: Status
    topic: str
    text: str


class _Checks:
    def __init__(self, kit: Path) -> None:
        self.kit, self.scans = kit, 0
        self.config: SiteConfig

    def settings(self) -> Results:
        path = self.kit / "local" / SITE_FILE
        if not path.exists():
            raise OctflError(f"{path} is missing. Run 'octfl site init'.")
        self.config = SiteConfig.read(path)
        yield "ok", f"Read {path}."

    def data(self) -> Results:
        self.config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.report = report_on(inventory := site_inventory(self.config, None))
        self.told, self.without_ids = (
            told_classes(inventory, self.config),
            sum(not scan.patient for scan in inventory.scans),
        )
        self.scans = self.report.samples
        files = ", ".join(f"{self.report.files[outcome]} {outcome}" for outcome in ("loaded", "skipped", "refused"))
        yield "ok", f"{self.scans} scans of {self.report.patients} patients. Files: {files}."
        yield "ok", " ".join(self.report.notes)
        if self.report.refused:
            yield "warn", f"To see why files were refused, run 'octfl data check DATA --reading KIT/local/{SITE_FILE}'."
        for problem in self.report.problems:
            yield "warn", problem
        if lack := lack_of_labels(self.config, inventory):
            yield "warn", f"{lack} As it is, the site takes part only in sage and concord-fast."

    def classes(self) -> Results:
        if not self.report.classes:
            yield "ok", "No scan has a label, so jobs will learn no names."
            return
        counts = {name: self.report.classes[name] for name in self.told}
        yield (
            "ok",
            f"Jobs will learn these names, without the counts: {', '.join(f'{c} ({n})' for c, n in counts.items())}.",
        )
        if self.config.classes is None:
            whose = "files" if self.without_ids else "patients"
            yield "warn", f"Any name that enough {whose} share would leave. List the right ones under 'classes'."
        if untold := [name for name in self.report.classes if name not in counts]:
            yield "warn", f"Too few patients to name: {some(untold)}. Unless a run has that class, its scans sit out."
        if rare := [name for name, count in counts.items() if count < self.config.min_class_count]:
            yield (
                "warn",
                f"Too few scans to report on: {', '.join(rare)}. If that is a misspelling, map it under 'spellings'.",
            )

    def disk(self) -> Results:
        self.config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self.config.state).close()
        free, needed = shutil.disk_usage(self.config.state).free, self.scans * _BYTES_PER_SCAN + _SPARE_BYTES
        if free < needed:
            yield ("FAIL", f"The state needs {needed >> 20} MiB, and {free >> 20} are free. Free some, or move it.")
        else:
            yield "ok", f"{free / 2**30:.1f} GiB is free for the state."

    def audit(self) -> Results:
        if name := startup_config(self.kit, "client").get("client", {}).get("fqsn"):
            claim_state(self.config.state, name.rpartition(".")[2])  # so that a patient can withdraw before any run
        if (self.config.state / LOG_NAME).exists():
            yield "ok", f"The chain of {verify_audit(self.config.state).entries} entries is intact."

    def device(self) -> Results:
        compute = choose_compute(self.config.device)
        yield (
            "ok",
            f"Training runs on {compute.device} in {str(compute.autocast_type or 'float32').removeprefix('torch.')}.",
        )
        if (declared := declared_gpus(self.kit)) > gpu_count():
            yield (
                "FAIL",
                f"The kit declares {declared} GPUs, not {gpu_count()}. Correct 'num_of_gpus' in local/resources.json.",
            )

    def policy(self) -> Results:
        for name in self.config.allowed_methods or []:
            find_method(name)
        faults = policy_violations(self.kit)
        yield from (("FAIL", fault) for fault in faults)
        if not faults:
            yield ("ok", f"label_edits is {self.config.label_edits}. No custom code, remote shell or log streaming.")

    def privacy(self) -> Results:
        budget, spending = self.config.epsilon_budget, read_spending(self.config.state)
        of_budget = "No epsilon_budget is set." if budget is None else "It joins only private runs."
        limit = "as an epsilon" if budget is None else f"of an epsilon_budget of {budget:g}"
        yield "ok", f"Private runs have spent {spending.epsilon():.3g} {limit}. {of_budget}"
        if budget is not None and spending.plain:
            yield "warn", f"The budget does not cover {counted(len(spending.plain), 'earlier run')} without 'epsilon'."
        if budget is not None and self.scans and self.without_ids:
            yield (
                "FAIL" if self.without_ids == self.scans else "warn",
                f"A private run cannot use {counted(self.without_ids, 'scan')} without a patient id. Add the ids.",
            )

    def filters(self) -> Results:
        yield from filter_findings(self.kit)

    def rights(self) -> Results:
        folders = [self.kit, *([self.config.cache_folder] if hasattr(self, "config") else [])]
        faults = job_obstacles(self.kit, folders)
        yield from faults
        if not faults:
            yield "ok", "The lead's jobs are allowed, and can start and write their files."

    def server(self) -> Results:
        yield from try_server(self.kit)

    def certificates(self) -> Results:
        for name in ("client.crt", "rootCA.pem"):
            try:
                ends = x509.load_pem_x509_certificate((self.kit / "startup" / name).read_bytes()).not_valid_after_utc
            except ValueError:
                raise OctflError(f"startup/{name} is not a certificate. {_RENEW}") from None
            days = (ends - datetime.now(UTC)).days
            if days >= _RENEW_WITHIN_DAYS:
                yield "ok", f"{name} is valid until {ends:%Y-%m-%d}."
            else:
                yield (
                    "FAIL" if days < 0 else "warn",
                    f"{name} {'expired' if days < 0 else 'expires'} on {ends:%Y-%m-%d}. {_RENEW}",
                )
        if (key := self.kit / "startup" / "client.key").stat().st_mode & 0o077:
            yield "FAIL", f"Other users can read the private key. Run chmod 600 on {key}."

    def versions(self) -> Results:
        found = ", ".join(f"{name} {version(name)}" for name in ("octfl", "nvflare", "torch", "monai"))
        if version("nvflare").startswith("2.9."):
            yield "ok", f"{found}."
        else:
            yield "FAIL", f"{found}. Install nvflare 2.9."
        if Path(shutil.which("python3") or "").parent != Path(sys.executable).parent:
            yield ("warn", "start.sh would run another python3. Activate this environment, or use the service unit.")
        require_plain(self.kit)


def _run(check: Callable[[], Results]) -> list[Finding]:
    findings = []
    try:
        for status, text in check():
            findings.append(Finding(status, check.__name__, text))
    except OctflError as error:
        findings.append(Finding("FAIL", check.__name__, str(error)))
    except OSError as error:
        findings.append(
            Finding("FAIL", check.__name__, f"{error.filename}: {error.strerror}. Check the path and its permissions.")
        )
    return findings


def check_site(kit: str | PathLike[str]) -> list[Finding]:
    """Test a hospital's settings, data, classes, disk, audit log, device, policy, rights, certificates and server."""
    startup_config(Path(kit), "client")
    checks = _Checks(Path(kit))
    findings = _run(checks.settings)
    if findings[0].status == "ok":
        findings += _run(checks.data)
        findings += _run(checks.classes) if checks.scans else []
        findings += [f for check in (checks.disk, checks.audit, checks.device, checks.policy) for f in _run(check)]
        findings += _run(checks.privacy)
    last = (checks.filters, checks.rights, checks.certificates, checks.server, checks.versions)
    return findings + [finding for check in last for finding in _run(check)]
