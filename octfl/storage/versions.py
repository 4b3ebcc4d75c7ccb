"""The format version of each kind of stored file."""

from octfl.common.errors import InputError


class Version:
    """The newest version of each kind of file, which is the one written. Every older one must still open."""

    # A site's state
    AUDIT_LOG = 1
    AUDIT_EXPORT = 1
    DATA_SOURCE = 1
    MESSAGE_LOG = 1
    REVIEWERS = 1
    PRIVATE_RUN = 1
    SCAN_INDEX = 1
    SHOWN_LABELS = 1
    SCAN_ORDER = 1
    SITE_KEY = 1
    SITE_MASKS = 1
    SITE_ROUND = 1
    SOFT_TARGETS = 1

    # A run's folder
    AUDIT_HEADS = 1
    CHECKPOINT = 1
    FAILURE = 1
    MASKING = 1
    INTERRUPTIONS = 1
    METRICS = 1
    MODEL = 2  # written only for a model that a reader of format 1 cannot build
    REPORT = 1
    SUMMARY = 1

    # Files that people write
    COORDINATOR_CONFIG = 1
    GRID = 1
    PROJECT = 1
    READING_OPTIONS = 1
    SETTINGS = 1
    SITE_CONFIG = 1

    # The rest
    BUNDLE_METADATA = 1
    GRID_RESULTS = 1
    GRID_TABLE = 1
    MESSAGE = 1
    POC_WORKSPACE = 1


def check_version(found: object, newest: int, where: object) -> None:
    """Refuse a stored file that this release cannot read."""
    if isinstance(found, str) and found.isdecimal():
        found = int(found[:9])
    if not isinstance(found, int | float):
        raise InputError(f"{where} has a 'format' that is no number. Write a whole number, as in 'format: 1'.")
    if found not in range(1, newest + 1):
        raise InputError(
            f"{where} has format version {found}, and this octfl reads up to {newest}. Upgrade octfl to open it."
        )
