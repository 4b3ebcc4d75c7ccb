"""A site's answer to the hello: the little that it tells of its data."""

from octfl.data.cases import case_numbers, members
from octfl.data.records import Inventory
from octfl.federation.client.inventory import told_classes
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import Greeting


def describe_data(config: SiteConfig, inventory: Inventory, *, uses_unlabelled: bool) -> Greeting:
    """The greeting of a run that is not private. `uses_unlabelled` says whether its method learns from such scans."""
    scans = inventory.scans
    return Greeting(
        classes=told_classes(inventory, config),
        samples=len(scans),
        lacks_labels=lack_of_labels(config, inventory) is not None,
        lacks_patient_ids=not all(scan.patient for scan in scans),
        has_volume_labels=bool(members(case_numbers(scans))),
        has_unlabelled_scans=uses_unlabelled and any(scan.label is None for scan in scans),
    )
