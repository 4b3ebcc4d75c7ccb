"""Whether the sites that have answered make up a run: their number, their classes and their labels."""

import json
from collections.abc import Iterable, Iterator, Mapping

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import suggest
from octfl.data.class_map import ClassMap
from octfl.data.labels.synonyms import Mismatch, Vocabularies, draft_class_map, find_mismatches, holders
from octfl.federation.layout import require_plain_names
from octfl.federation.server.roster import Roster
from octfl.federation.settings import RunSettings


def _unlisted(vocabularies: Vocabularies, wanted: list[str]) -> Iterator[Mismatch]:
    for name in sorted({name for names in vocabularies.values() for name in names} - set(wanted)):
        yield Mismatch(name, None, f"is not in 'classes' ({', '.join(wanted)})")


def _without_examples(held: Mapping[str, list[str]], classes: list[str], class_map: ClassMap) -> Iterator[Mismatch]:
    """Find the coarse labels with a class that no label names by itself, and that could thus not be learnt."""
    for label in sorted({label for labels in held.values() for label in labels}):
        allowed = class_map.classes_of(label)
        lacking = [f"'{name}'" for name in allowed if name not in classes]
        if len(allowed) > 1 and lacking:
            yield Mismatch(label, None, f"may mean {' or '.join(lacking)}, which is no class of the run")


def _refusal(mismatches: list[Mismatch], vocabularies: Vocabularies, class_map: ClassMap) -> InputError:
    lines = ["The sites' classes do not agree." if len(vocabularies) > 1 else "Some labels may be no classes."]
    for name, _, cause in mismatches:
        sites = ", ".join(holders(vocabularies, name))
        lines.append(f"'{name}' ({sites}) {cause}.")
    draft = draft_class_map(mismatches, class_map)
    example = f", as in {json.dumps(draft, ensure_ascii=False)}" if draft != class_map.setting else ""
    lines.append(
        f"Map each label to its class, or to null, under 'class_map'{example}. If one is a class of its own, list all "
        "the classes in the setting 'classes'."
    )
    return InputError(" ".join(lines))


def agree_on_classes(
    held: Mapping[str, Iterable[str]], wanted: list[str] | None, class_map: ClassMap | None = None
) -> list[str]:
    """The run's classes, from each site's labels. A site may lack a class or add one, but not name one otherwise."""
    class_map = class_map or ClassMap()
    labels = {site: list(names) for site, names in held.items()}
    vocabularies = {site: class_map.classes_among(names) for site, names in labels.items()}
    classes = wanted or sorted({name for names in vocabularies.values() for name in names})
    found = [
        *_unlisted(vocabularies, classes),
        *_without_examples(labels, classes, class_map),
        *find_mismatches(vocabularies, confirmed=wanted or []),
    ]
    if found:
        by_name = {mismatch.name: mismatch for mismatch in found}  # the later kinds say more
        named = {site: [*labels[site], *vocabularies[site]] for site in labels}
        raise _refusal([by_name[name] for name in sorted(by_name)], named, class_map)
    if len(classes) < 2:
        held_classes = f"hold only the class {classes[0]!r}" if classes else "name no class"
        raise InputError(
            f"The sites {held_classes}. Training needs at least two. A site names a rare class only if its site.yaml "
            "lists it under 'classes'."
        )
    return classes


def check_sites(settings: RunSettings, sites: list[str]) -> None:
    """Refuse settings that name sites, or more sites, than the run has, and site names that are not plain text."""
    require_plain_names(sites)
    for name in settings.trusted_sites:
        if name not in sites:
            raise InputError(f"'trusted_sites' names '{name}', which is not in the run. {suggest(name, sites)}")
    if (settings.min_sites or 0) > len(sites):
        raise InputError(f"'min_sites' is {settings.min_sites}, but the run has {len(sites)} sites. Lower it.")


def check_labelled(roster: Roster, settings: RunSettings) -> None:
    """Refuse a run that has too few sites with labels, or that trusts a site without."""
    if not roster.sites_with_labels:
        raise InputError("No site has enough labelled scans. Run 'octfl site check' at a site that should have them.")
    for site in settings.trusted_sites:
        if site in roster.sites_without_labels:
            raise InputError(f"'trusted_sites' names '{site}', which has too few labels to train on. Take it out.")
    if (settings.min_sites or 0) > len(roster.quorum_sites):
        raise InputError(
            f"'min_sites' is {settings.min_sites}, and sites without labels ({', '.join(roster.sites_without_labels)}) "
            f"do not count towards it in this method. Lower it to {len(roster.quorum_sites)}."
        )


def note_on_labels(roster: Roster, method: str, uses_unlabelled: bool) -> list[str]:
    """Warn of the sites that lack labels, and return that as a note for the report."""
    names = ", ".join(roster.sites_without_labels)
    if not names:
        return []
    if uses_unlabelled:
        note = f"{names} had too few labels to be judged or scored, and took part with unlabelled scans."
    else:
        note = (
            f"{names} sat out, with too few labels for this run of {method}. sage and concord-fast can learn from "
            "unlabelled scans."
        )
    log.warning("%s", note)
    return [note]
