"""The format version of each kind of stored file."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

from octfl.common.errors import InputError
from octfl.storage.migrations import checkpoint, data_source, masking, model, scan_index, settings, summary

Upgrade = Callable[[dict[str, Any]], dict[str, Any]]


class Format(int):
    """The newest version of a format that has changed. Its first upgrade turns version 1 into 2, and so on."""

    upgrades: tuple[Upgrade, ...]

    def __new__(cls, *upgrades: Upgrade) -> Self:
        version = super().__new__(cls, len(upgrades) + 1)
        version.upgrades = upgrades
        return version


class Version:
    """The newest version of each kind of file, which is the one written. Every older one must still open.

    To change a format, write its upgrade in `octfl.storage.migrations`, and name it here in a `Format`.
    """

    # A site's state
    AUDIT_LOG = 1
    AUDIT_EXPORT = 1
    DATA_SOURCE = Format(data_source.add_reading_options, data_source.name_the_unlabelled)
    DOUBTS = 1
    HELD_BACK = 1
    MESSAGE_LOG = 1
    REVIEW_ADDRESS = 1
    REVIEWERS = 1
    NOISED_REPLY = 1
    PRIVATE_RUN = Format(settings.upgrade_private_run)
    SCAN_INDEX = Format(scan_index.add_eye_visit_and_device)
    SHOWN_LABELS = 1
    SCAN_ORDER = 1
    SITE_KEY = 1
    SITE_MASKS = 1
    SITE_ROUND = 1
    SOFT_TARGETS = 1

    # A run's folder
    AUDIT_HEADS = 1
    CHECKPOINT = Format(checkpoint.upgrade_1_to_2)
    FAILURE = 1
    MASKING = Format(masking.drop_keys)
    INTERRUPTIONS = 1
    METRICS = 1
    MODEL = Format(model.upgrade_1_to_2, model.upgrade_2_to_3)
    REPORT = 1
    SUMMARY = Format(summary.upgrade_1_to_2)

    # Files that people write
    COORDINATOR_CONFIG = 1
    GRID = Format(settings.upgrade_grid)
    PROJECT = 1
    READING_OPTIONS = 1
    SETTINGS = Format(settings.upgrade_config)
    SITE_CONFIG = 1

    # The rest
    BUNDLE_METADATA = 1
    GRID_RESULTS = Format(settings.upgrade_grid_result, settings.pin_relabel_margin)
    GRID_TABLE = 1
    JOB = Format(settings.upgrade_job)
    MIRROR = 1
    POC_WORKSPACE = 1


def settings_format(method: str | None) -> Format:
    """`Version.SETTINGS`, for a file that is read for `method` whichever method it names."""
    return Format(partial(settings.upgrade_config, method=method))


def check_version(found: object, newest: int, where: object) -> int:
    """Return a stored file's version, or refuse a file that this release cannot read."""
    if isinstance(found, str) and found.isdecimal():
        found = int(found[:9])
    if not isinstance(found, int | float):
        raise InputError(f"{where} has a 'format' that is no number. Write a whole number, as in 'format: 1'.")
    if found not in range(1, newest + 1):
        raise InputError(
            f"{where} has format version {found}, and this octfl reads up to {newest}. Upgrade octfl to open it."
        )
    return int(found)


def upgraded(content: dict[str, Any], found: object, newest: int, where: object) -> dict[str, Any]:
    """Bring what was stored under the version `found` to the format `newest`."""
    version = check_version(found, newest, where)
    if isinstance(newest, Format):
        for upgrade in newest.upgrades[version - 1 :]:
            content = upgrade(content)
    return content
