"""Whether a site joins a run with labels of its own, or with unlabelled scans alone."""

from collections import Counter
from itertools import compress

from octfl.audit.ledger import replay
from octfl.audit.log import LOG_NAME, read_log
from octfl.data.class_map import ClassMap
from octfl.data.records import Inventory
from octfl.data.splits import own_test_set
from octfl.federation.config import SiteConfig


def fewest_scans(min_class_count: int) -> int:
    """The number of scans that a site needs for any step."""
    return max(min_class_count, 2)


def _graded(config: SiteConfig) -> int:
    """Count the scans that have no source label, and that people have given one."""
    if not (config.state / LOG_NAME).exists():
        return 0
    ledger = replay(read_log(config.state), None)
    ledger.policy = config.label_edits
    unlabelled = (scan for scan, source in ledger.imported.items() if source.label is None)
    return sum(ledger.decided(scan) and ledger.decisions[scan].label is not None for scan in unlabelled)


def lack_of_labels(config: SiteConfig, inventory: Inventory, class_map: ClassMap | None = None) -> str | None:
    """Say so if the source labels, with those that people have given since, are too few to train on."""
    least = fewest_scans(config.min_class_count)
    class_map = class_map or ClassMap()
    in_test_set = own_test_set(inventory.scans)
    labels = Counter(scan.label for scan in compress(inventory.scans, ~in_test_set))
    count = sum(scans for label, scans in labels.items() if label and class_map.classes_of(label))
    if count < least:  # only then is the log worth reading
        count += _graded(config)
    if count >= least:
        return None
    where = " outside its test set" if in_test_set.any() else ""
    return (
        f"{config.data} has {count} labelled scans{where}, and a site needs at least {least} to train on its "
        "labels. Put its scans in class folders, or add labels.csv."
    )
