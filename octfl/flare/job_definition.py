"""A run's settings as an NVFlare job. It names two installed classes, and carries no code."""

import tempfile
from pathlib import Path

from nvflare import FedJob

from octfl.federation.settings import RunSettings
from octfl.flare.controller import Coordinator
from octfl.flare.executor import SiteExecutor
from octfl.flare.names import JOB_SETTINGS, TASK
from octfl.storage.files import write_yaml
from octfl.storage.versions import Version

_POLL_SECONDS = 0.02  # NVFlare's default of 2 would delay every exchange; long polling keeps an idle site quiet


class OctflJob(FedJob):
    """The job of a method. Every setting is stored, so that a new default cannot change it."""

    def __init__(self, method: str, settings: RunSettings) -> None:
        super().__init__(name=method, min_clients=settings.min_sites or 1)
        self._scratch = tempfile.TemporaryDirectory(prefix="octfl-job-")  # NVFlare copies the file at each export
        settings_file = Path(self._scratch.name, JOB_SETTINGS)
        write_yaml(settings_file, {"method": method, **settings.model_dump(mode="json")}, Version.JOB)
        self.set_app_packages(["octfl"])
        self.to_server(Coordinator(), id="coordinator")
        self.to_server({"server": {"task_request_interval": _POLL_SECONDS}})
        self.add_file_to_server(str(settings_file), app_folder_type="config")
        self.to_clients(SiteExecutor(), tasks=[TASK])
        if settings.gpus:
            self.job.add_resource_spec("@default", {"num_of_gpus": settings.gpus})
