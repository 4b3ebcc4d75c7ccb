"""The scans that a site may use, and the names of classes that it may tell."""

from collections import defaultdict
from collections.abc import Iterable

from octfl.audit.withdrawn import read_withdrawn
from octfl.common.errors import InputError
from octfl.common.text import counted, fold, some
from octfl.data.cache.store import Cache
from octfl.data.cases import patient_groups
from octfl.data.class_map import ClassMap
from octfl.data.inventory.folder import take_inventory
from octfl.data.options import reading_for
from octfl.data.records import Inventory, Preparation
from octfl.federation.client.joining import fewest_scans
from octfl.federation.config import SiteConfig
from octfl.federation.protocol.messages import MAX_CLASSES


def without_withdrawn(inventory: Inventory, config: SiteConfig) -> Inventory:
    """Leave out the scans of patients who have withdrawn, and erase what reading their files has cached."""
    return read_withdrawn(config.state).leave_out(inventory, Cache(config.cache_folder))


def site_inventory(config: SiteConfig, preparation: Preparation | None, *, private: bool = False) -> Inventory:
    """Read a site's data as its `site.yaml` says. In a `private` run no count is an error, which would reveal it."""
    inventory = take_inventory(config.data, config.open_cache(), preparation=preparation, reading=config)
    inventory = without_withdrawn(inventory, config)
    if private:
        return inventory
    count = len(inventory.scans)
    least = fewest_scans(config.min_class_count)
    if count < least:
        raise InputError(f"{config.data} has {counted(count, 'scan')}, and a site needs at least {least}. Add scans.")
    classes = len(inventory.class_counts())
    if classes > MAX_CLASSES:
        raise InputError(
            f"{config.data} has {classes} classes, more than the limit of {MAX_CLASSES}. If its folders are "
            "patients and not classes, add labels.csv."
        )
    return inventory


def rare_classes(inventory: Inventory, least: int) -> list[str]:
    """List the classes that fewer than `least` patients share. Such a class name could be a patient's name."""
    patients = defaultdict(set)
    for scan, patient in zip(inventory.scans, patient_groups(inventory.scans).tolist(), strict=True):
        patients[scan.label].add(patient)
    return [name for name in inventory.class_counts() if len(patients[name]) < least]


def told_classes(inventory: Inventory, config: SiteConfig) -> list[str]:
    """List the classes whose names may leave: all if someone at the site has listed them, and else no rare one."""
    listed = reading_for(inventory.folder, config).classes is not None
    rare = [] if listed else rare_classes(inventory, config.min_class_count)
    return [name for name in inventory.class_counts() if name not in rare]


def listing_classes(config: SiteConfig, inventory: Inventory | None = None) -> SiteConfig:
    """Write out the classes that a simulated site holds, as its engineer would, so that it tells even rare ones."""
    try:
        inventory = inventory or take_inventory(config.data, Cache(config.cache_folder), reading=config)
    except InputError:  # the site will say so itself
        return config
    listed = reading_for(inventory.folder, config).classes
    return config.model_copy(update={"classes": listed or list(inventory.class_counts()) or None})


def unknown_labels(labels: Iterable[str], classes: list[str], class_map: ClassMap) -> list[str]:
    """List the labels that stand for a class which a run lacks."""
    known = set(map(fold, classes))
    return [label for label in labels if not known >= set(map(fold, class_map.classes_of(label)))]


def sitting_out(inventory: Inventory, classes: list[str], class_map: ClassMap) -> str | None:
    """Warn of the scans whose class a run lacks, if there are any."""
    counts = inventory.class_counts()
    lacking = {name: counts[name] for name in unknown_labels(counts, classes, class_map)}
    if not lacking:
        return None
    return (
        f"The run has no class {some(list(lacking))}, so it leaves out {counted(sum(lacking.values()), 'scan')}. "
        "If that is a true class, list it under 'classes', in site.yaml and in the job."
    )
