"""A job's `class_map`: which of the run's classes each of the sites' labels stands for."""

from collections.abc import Iterable, Mapping

from octfl.common.text import fold, two_spellings
from octfl.data.grouping import distinct, only
from octfl.data.labels.vocabulary import asks_for_no_label

ClassMapSetting = dict[str, str | list[str] | None]


class ClassMap:
    """Maps a label to one class, to several if it is a coarse label, or to none if its scans are left out.

    A label that is not in the map is a class itself. Case, spacing and word separators are ignored.
    """

    def __init__(self, setting: Mapping[str, str | list[str] | None] | None = None) -> None:
        self._targets = {
            label: [target] if isinstance(target, str) else distinct(target or [])
            for label, target in (setting or {}).items()
        }
        self._by_folded = {fold(label): targets for label, targets in self._targets.items()}

    @property
    def coarse_labels(self) -> list[str]:
        """The labels that stand for several classes."""
        return [label for label, targets in self._targets.items() if len(targets) > 1]

    @property
    def setting(self) -> ClassMapSetting:
        """The map as a job writes it."""
        return {label: only(targets) or targets or None for label, targets in self._targets.items()}

    def names(self, label: str) -> bool:
        """Tell whether the map names a label."""
        return fold(label) in self._by_folded

    def classes_of(self, label: str) -> list[str]:
        """List the classes that a label allows."""
        return self._by_folded.get(fold(label), [label])

    def class_of(self, label: str | None) -> str | None:
        """Return the one class of a label, or None if it is coarse or left out."""
        classes = self.classes_of(label) if label else []
        return classes[0] if len(classes) == 1 else None

    def scored_as(self, label: str) -> str | None:
        """Return the name that a label is scored under: its class, or the first coarse label of the same classes."""
        classes = set(map(fold, self.classes_of(label)))
        alike = (name for name in self.coarse_labels if set(map(fold, self.classes_of(name))) == classes)
        return next(alike, self.class_of(label))

    def over(self, earlier: "ClassMap") -> "ClassMap":
        """Add what an `earlier` map says of the labels that are not in this one, and map its classes on."""
        own_classes = {fold(name) for targets in self._targets.values() for name in targets}
        inherited: ClassMapSetting = {}
        for label in earlier.setting:
            if not self.names(label) and fold(label) not in own_classes:
                mapped = [self.classes_of(name) for name in earlier.classes_of(label)]
                inherited[label] = [name for names in mapped for name in names] if all(mapped) else None
        return ClassMap(inherited | self.setting)

    def classes_among(self, labels: Iterable[str]) -> list[str]:
        """List the classes of those labels that stand for exactly one."""
        return distinct(filter(None, map(self.class_of, labels)))

    def check(self) -> None:
        """Raise ValueError if the map is ambiguous. A log holds both labels and classes, so no class is mapped on."""
        twins = two_spellings(self._targets)
        if twins:
            raise ValueError(f"'{twins[0]}' and '{twins[1]}' are one label. Give it once")
        for label, targets in self._targets.items():
            for target in targets:
                if not target.strip():
                    raise ValueError(f"'{label}' is mapped to an empty name. Give a class, or null to leave it out")
                if asks_for_no_label(target):
                    raise ValueError(f"only a site's 'spellings' can make '{label}' {target}. Give a class, or null")
                if self.classes_of(target) != [target]:
                    raise ValueError(f"'{target}' is both a class of '{label}' and mapped itself. Map each label once")
