"""A site's answer to the hello: the little that it tells of its data."""

from octfl.data.cases import case_numbers, members
from octfl.data.records import Inventory
from octfl.data.subgroups import common_values
from octfl.federation.client.holdback import holds_back
from octfl.federation.client.inventory import told_classes
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import Greeting
from octfl.federation.settings import RunSettings, StudySettings


def describe_data(
    config: SiteConfig, inventory: Inventory, settings: RunSettings, *, uses_unlabelled: bool
) -> Greeting:
    """The greeting of a run that is not private. `uses_unlabelled` says whether its method learns from such scans."""
    scans = inventory.scans
    columns = settings.subgroups if isinstance(settings, StudySettings) else []
    return Greeting(
        classes=told_classes(inventory, config),
        samples=len(scans),
        lacks_labels=lack_of_labels(config, inventory, settings.mapping) is not None,
        lacks_patient_ids=not all(scan.patient for scan in scans),
        has_volume_labels=bool(members(case_numbers(scans))),
        holds_back=holds_back(config, scans, settings),
        has_unlabelled_scans=uses_unlabelled and any(scan.label is None for scan in scans),
        subgroups={column: common_values(scans, column, config.min_class_count) for column in columns},
    )
