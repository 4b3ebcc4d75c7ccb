"""Whether the sites that have answered make up a run: their number, their classes and their labels."""

from collections.abc import Iterable, Mapping

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import suggest, two_spellings
from octfl.federation.server.roster import Roster
from octfl.federation.settings import RunSettings


def agree_on_classes(held: Mapping[str, Iterable[str]], wanted: list[str] | None) -> list[str]:
    """The run's classes, from those that each site holds. A site may lack some, but not spell them otherwise."""
    holder = {name: f"site {site}" for site in sorted(held, reverse=True) for name in held[site]}
    holder |= dict.fromkeys(wanted or [], "the setting 'classes'")
    twins = two_spellings(sorted(holder))
    if twins:
        first, second = twins
        raise InputError(
            f"'{first}' ({holder[first]}) and '{second}' ({holder[second]}) are two spellings of one class. Use one "
            "everywhere: rename it, or map it under 'spellings' in site.yaml."
        )
    unlisted = sorted(holder.keys() - set(wanted or []))
    if wanted and unlisted:
        raise InputError(
            f"The class '{unlisted[0]}' of {holder[unlisted[0]]} is not in 'classes' ({', '.join(wanted)}). Add it "
            "there, correct the site's labels, or map it under 'spellings' in site.yaml."
        )
    if len(holder) < 2:
        found = f"hold only the class {next(iter(holder))!r}" if holder else "name no class"
        raise InputError(
            f"The sites {found}. Training needs at least two. A site names a rare class only if its site.yaml lists "
            "it under 'classes'."
        )
    return wanted or sorted(holder)


def check_sites(settings: RunSettings, sites: list[str]) -> None:
    """Refuse settings that name sites, or more sites, than the run has."""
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
