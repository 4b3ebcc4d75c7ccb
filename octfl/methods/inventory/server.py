"""`inventory` at the coordinator."""

from collections.abc import Mapping

import numpy as np

from octfl.common.errors import InputError
from octfl.common.text import fold
from octfl.data.class_map import ClassMap
from octfl.data.devices import DEVICES
from octfl.data.holdings import Counts, SiteHoldings, StudyHoldings
from octfl.data.labels.synonyms import draft_class_map, find_mismatches
from octfl.federation.method import Method, State
from octfl.federation.protocol.records import Empty
from octfl.federation.protocol.statistics import Aggregate
from octfl.methods.inventory.client import Holdings, count_holdings
from octfl.methods.inventory.settings import InventorySettings


def _counts(row: np.ndarray | Aggregate | None) -> Counts | None:
    values = row.values if isinstance(row, Aggregate) else row
    if values is None or not values.any():
        return None
    scans, eyes, patients = values.astype(int).tolist()
    return Counts(scans=scans, eyes=eyes or None, patients=patients)


class Inventory(Method[InventorySettings, State]):
    """An inventory: each site's classes, numbers of scans, eyes and patients, and devices. It trains nothing."""

    settings_type = InventorySettings
    state_type = State
    steps = (count_holdings,)
    trains = False
    only_reads = True

    @classmethod
    def run_classes(cls, settings: InventorySettings, held: Mapping[str, list[str]]) -> list[str]:
        """Every label that a site names, in one of its spellings."""
        names = {fold(name): name for labels in held.values() for name in labels}
        if not names:
            raise InputError("No site names a class. A site names a rare one only if site.yaml lists it in 'classes'.")
        return sorted(names.values())

    @classmethod
    def uses_unlabelled(cls, settings: InventorySettings) -> bool:
        return True

    def learns_from_cases(self) -> bool:
        return True

    def _describe(self, site: str, reply: Holdings) -> SiteHoldings:
        rows = dict(zip(map(fold, self.federation.classes), reply.classes.rows, strict=True))
        devices = {name: _counts(row) for name, row in zip(DEVICES, reply.devices.rows, strict=True)}
        return SiteHoldings(
            total=_counts(reply.total),
            held_back=_counts(reply.held_back),
            unlabelled=_counts(reply.unlabelled),
            classes={name: _counts(rows[fold(name)]) for name in self.federation.roster.greetings[site].classes},
            devices={name: counts for name, counts in devices.items() if counts},
        )

    def start(self) -> State:
        roster = self.federation.roster
        replies = self.federation.ask(count_holdings, dict.fromkeys(roster.all_sites, Empty()))
        sites = {site: self._describe(site, reply) for site, reply in replies.items()}
        given = ClassMap(self.settings.class_map)
        vocabularies = {site: given.classes_among(roster.greetings[site].classes) for site in roster.all_sites}
        mismatches = find_mismatches(vocabularies)
        self.federation.measures["inventory"] = StudyHoldings(
            sites=sites,
            mismatches={mismatch.name: mismatch.cause for mismatch in mismatches},
            class_map=draft_class_map(mismatches, given),
        ).model_dump()
        return State()
