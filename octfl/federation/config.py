"""`site.yaml` and `coordinator.yaml`: what each participant decides for itself. A job cannot change them."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from octfl.audit.entries import Policy
from octfl.common.errors import InputError
from octfl.data.cache.store import Cache
from octfl.data.options import Reading
from octfl.federation.settings import BUILT_IN, DEVICE
from octfl.storage.files import require_outside
from octfl.storage.validation import LocalFile, Names
from octfl.storage.versions import Version

Device = Annotated[str, Field(pattern=DEVICE, description="Use auto, cpu or cuda:N.")]


class SiteConfig(Reading):
    """A site's `site.yaml`. The template in `site_templates/` explains each field."""

    format_version = Version.SITE_CONFIG

    data: Path
    state: Path
    label_edits: Policy = "review"
    min_class_count: int = Field(default=5, ge=1)
    allowed_methods: Names | None = None
    require_secure_aggregation: bool = False
    epsilon_budget: float | None = Field(default=None, gt=0)
    keep_messages: bool = False
    head_statistics: bool = True
    device: Device = "auto"
    threads: int | None = Field(None, ge=1)
    cache: Path | None = None
    cache_gib: float | None = Field(default=None, gt=0)
    turns: Path | None = None

    @model_validator(mode="after")
    def _scans_are_only_read(self) -> Self:
        for folder in (self.state, self.cache_folder):
            require_outside(folder, self.data)
        return self

    @property
    def cache_folder(self) -> Path:
        """The folder of decoded scans and features."""
        return self.cache or self.state / "cache"

    def open_cache(self) -> Cache:
        """The site's cache, with its limit on size."""
        return Cache(self.cache_folder, self.cache_gib)


class CoordinatorConfig(LocalFile):
    """The server's `coordinator.yaml`. The template in `site_templates/` explains each field."""

    format_version = Version.COORDINATOR_CONFIG

    runs: Path = Path("runs")
    test: Path | None = None
    weights: dict[str, Path] = {}
    public_data: dict[str, Path] = {}
    device: Device = "auto"
    cache: Path | None = None
    summary_to: Path | None = None
    """Set by a simulation, which takes the summary from this file and publishes it itself."""

    @property
    def cache_folder(self) -> Path:
        """The folder of decoded scans."""
        return self.cache or self.runs / "cache"

    def source(self, section: str, name: str) -> str | Path:
        """The path that a job's name stands for, or the name itself if it is built in."""
        if name in getattr(self, section):
            return getattr(self, section)[name]
        if name not in BUILT_IN[section]:
            raise InputError(f"The job names '{name}'. List its path under '{section}' in coordinator.yaml.")
        return name
