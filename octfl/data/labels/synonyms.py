"""Comparing the sites' class names, to find those that seem to mean the same, or of which one includes another."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from octfl.common.text import fold
from octfl.data.class_map import ClassMap, ClassMapSetting
from octfl.data.grouping import group_by
from octfl.data.labels.vocabulary import is_diagnosis, is_doubtful, may_be_missing

_SYNONYM_LIST = """
    normal, no, healthy, control, controls, nor, norm, nl, nml, wnl, within normal limits, nad, unremarkable
    normal, normal retina, normal macula, healthy control, no finding, no findings, no disease, no pathology
    normal, gesund, normalbefund, unauffällig, sain, sano, normale, 正常
    dme, dmo, dmö, diabetic macular edema, diabetic macular oedema
    cnv, mnv, cnvm, choroidal neovascularization, choroidal neovascularisation
    cnv, macular neovascularization, macular neovascularisation, wet amd, namd, neovascular amd, exudative amd
    drusen, druse, drusas
    amd, armd, dmla, dmae, age-related macular degeneration, macular degeneration
    dry amd, non-exudative amd, non-neovascular amd
    ga, geographic atrophy
    erm, epiretinal membrane, macular pucker
    csc, cscr, csr, cscc, central serous chorioretinopathy, central serous retinopathy
    mh, macular hole, ftmh, full-thickness macular hole
    dr, diabetic retinopathy
    cme, cmo, cystoid macular edema, cystoid macular oedema
    rvo, retinal vein occlusion
    brvo, branch retinal vein occlusion
    crvo, central retinal vein occlusion
    rao, retinal artery occlusion
    vmt, vitreomacular traction
    vid, vitreomacular interface disease
    ped, pigment epithelial detachment
    pcv, polypoidal choroidal vasculopathy
    stargardt, stargardt disease
    rp, retinitis pigmentosa
"""
_ROWS = [[fold(name) for name in line.split(",")] for line in _SYNONYM_LIST.strip().splitlines()]
_MEANINGS = {name: row[0] for row in _ROWS for name in row}
"""The usual name of each known one, both folded."""
_HEALTHY = "normal"
_SUBTYPES = {
    "amd": {"cnv", "drusen", "ga", "dryamd", "earlyamd", "intermediateamd", "iamd"},
    "dryamd": {"drusen", "ga"},
    "rvo": {"brvo", "crvo"},
}
_MIN_LENGTH_OF_A_TYPO = 5

Vocabularies = Mapping[str, Collection[str]]
"""The class names of each site."""


class Mismatch(NamedTuple):
    """A class name that does not fit the other sites' names.

    Attributes:
        target: What `class_map` should make of it, or None if only a person can tell.
        cause: Completes a sentence that begins with the name.
    """

    name: str
    target: str | list[str] | None
    cause: str


def holders(vocabularies: Vocabularies, name: str) -> list[str]:
    """List the sites that have a class name."""
    return sorted(site for site, names in vocabularies.items() if name in names)


def _is_known(name: str) -> bool:
    return fold(name) in _MEANINGS or is_diagnosis(name)


def _meaning(name: str) -> str:
    """Reduce a name to what its synonyms share. An unknown name that is nearly a known one counts as that."""
    folded = fold(name)
    if not _is_known(name) and len(folded) >= _MIN_LENGTH_OF_A_TYPO and folded.isalpha():
        alike = [known for known in _MEANINGS if known[:2] == folded[:2] and abs(len(known) - len(folded)) < 2]
        for known in difflib.get_close_matches(folded, alike, n=1, cutoff=0.8):
            return _MEANINGS[known]
    return _MEANINGS.get(folded, folded)


class _Comparison:
    """The names of all sites. Those in `confirmed` are classes of their own, because a person has listed them."""

    def __init__(self, vocabularies: Vocabularies, confirmed: Collection[str]) -> None:
        self._vocabularies = vocabularies
        self._confirmed = confirmed
        names = {*confirmed, *(name for held in vocabularies.values() for name in held)}
        self._by_meaning = group_by(sorted(names, key=self._rank), _meaning)

    def _rank(self, name: str) -> tuple[bool, int, bool, str]:
        """Order synonyms so that the one to keep is first: a confirmed one, else the commonest, else the usual one."""
        sites = len(holders(self._vocabularies, name))
        return name not in self._confirmed, -sites, fold(name) != _meaning(name), name

    def _held_together(self, some: Collection[str], others: Collection[str]) -> bool:
        """Tell whether a site has a name of each kind, and so tells them apart."""
        return any(set(held) & set(some) and set(held) & set(others) for held in self._vocabularies.values())

    def synonyms(self) -> Iterator[Mismatch]:
        """Find the names that should give way to another of the same meaning."""
        for meaning, (kept, *others) in self._by_meaning.items():
            for name in others:
                if fold(name) == fold(kept):
                    yield Mismatch(name, kept, f"is another spelling of '{kept}'")
                    continue
                may_differ = meaning != _HEALTHY and _is_known(name) and self._held_together([name], [kept])
                if name not in self._confirmed and not may_differ:
                    yield Mismatch(name, kept, f"seems to mean '{kept}'")

    def overlaps(self) -> Iterator[Mismatch]:
        """Find the names that include classes of other sites."""
        for meaning, subtypes in _SUBTYPES.items():
            names = self._by_meaning.get(meaning, [])
            present = sorted(subtypes & self._by_meaning.keys())
            finer = [name for subtype in present for name in self._by_meaning[subtype]]
            if not finer or self._held_together(names, finer):
                continue
            kept = [self._by_meaning[subtype][0] for subtype in present if subtype not in _SUBTYPES]
            for name in names:
                if name not in self._confirmed:
                    target = kept if len(kept) > 1 else None
                    yield Mismatch(name, target, "includes " + " and ".join(f"'{other}'" for other in finer))

    def _unconfirmed(self) -> list[str]:
        return sorted({name for held in self._vocabularies.values() for name in held} - set(self._confirmed))

    def stand_ins(self) -> Iterator[Mismatch]:
        """Find the unknown names that may be a site's word for a class, since no site has both."""
        for name in self._unconfirmed():
            if _is_known(name):
                continue
            rivals = [names[0] for names in self._by_meaning.values() if not self._held_together([name], names)]
            if rivals:
                yield Mismatch(name, None, "may be another word for " + " or ".join(f"'{rival}'" for rival in rivals))

    def non_classes(self) -> Iterator[Mismatch]:
        """Find the names that may stand for no value, as `-1` does, or that hedge, as `possible CNV` does."""
        for name in self._unconfirmed():
            if not _is_known(name) and (may_be_missing(name) or is_doubtful(name)):
                yield Mismatch(name, None, "does not read as a class")

    def strangers(self) -> Iterator[Mismatch]:
        """Find the names of a site that shares none with the others, and has none that is a known diagnosis."""
        for site, held in self._vocabularies.items():
            others = {_meaning(name) for other, names in self._vocabularies.items() if other != site for name in names}
            unknown = [name for name in held if not _is_known(name) and _meaning(name) not in others]
            if others and 1 < len(unknown) == len(held):
                for name in sorted(set(unknown) - set(self._confirmed)):
                    yield Mismatch(name, None, "is of a site that shares no class with the others")


def find_mismatches(vocabularies: Vocabularies, confirmed: Collection[str] = ()) -> list[Mismatch]:
    """List each name that may wrongly become a class of its own. A site may lack a class, or add a known one."""
    comparison = _Comparison(vocabularies, confirmed)
    found = [
        *comparison.stand_ins(),
        *comparison.non_classes(),
        *comparison.strangers(),
        *comparison.synonyms(),
        *comparison.overlaps(),
    ]
    by_name = {mismatch.name: mismatch for mismatch in found}  # the later kinds say more
    return [by_name[name] for name in sorted(by_name)]


def draft_class_map(mismatches: list[Mismatch], earlier: ClassMap) -> ClassMapSetting:
    """Add to an `earlier` map what settles those mismatches which have a likely remedy."""
    remedies = {fold(name): (name, target) for name, target, _ in reversed(mismatches) if target}
    added = ClassMap(dict(reversed(remedies.values())))
    followed = {
        label: [final for name in earlier.classes_of(label) for final in added.classes_of(name)]
        for label in earlier.setting
    }
    new = {label: target for label, target in added.setting.items() if not earlier.names(label)}
    return ClassMap(followed | new).setting
