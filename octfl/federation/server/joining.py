"""Whether the sites that have answered make up a run: their number, their classes and their labels."""

from collections.abc import Iterable, Mapping

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import suggest, two_spellings
from octfl.federation.server.exchange import Federation
from octfl.federation.settings import Settings


def agree_on_classes(held: Mapping[str, Iterable[str]], wanted: list[str] | None) -> list[str]:
    """The run's classes, from those that each site holds. A site may lack some, but not spell them otherwise."""
    holder = {name: f"site {site}" for site in sorted(held, reverse=True) for name in held[site]}
    holder |= dict.fromkeys(wanted or [], "the setting 'classes'")
    if twins := two_spellings(sorted(holder)):
        raise InputError(
            f"'{twins[0]}' ({holder[twins[0]]}) and '{twins[1]}' ({holder[twins[1]]}) are two spellings of one "
            "class. Use one everywhere: rename it, or map it under 'spellings' in site.yaml."
        )
    if wanted and (strange := sorted(holder.keys() - set(wanted))):
        raise InputError(
            f"The class '{strange[0]}' of {holder[strange[0]]} is not in 'classes' ({', '.join(wanted)}). Add it "
            "there, correct the site's labels, or map it under 'spellings' in site.yaml."
        )
    if len(holder) < 2:
        found = f"hold only the class {next(iter(holder))!r}" if holder else "name no class"
        raise InputError(
            f"The sites {found}. Training needs at least two. A site names a rare class only if its site.yaml lists "
            "it under 'classes'."
        )
    return wanted or sorted(holder)


def check_sites(settings: Settings, sites: list[str]) -> None:
    """Refuse settings that name sites, or more sites, than the run has."""
    for name in settings.trusted_sites:
        if name not in sites:
            raise InputError(f"'trusted_sites' names '{name}', which is not in the run. {suggest(name, sites)}")
    if (settings.min_sites or 0) > len(sites):
        raise InputError(f"'min_sites' is {settings.min_sites}, but the run has {len(sites)} sites. Lower it.")


def check_labelled(federation: Federation) -> None:
    """Refuse a run that has too few sites with labels, or that trusts a site without."""
    settings, lacking = federation.settings, federation._without_labels
    if not federation.sites:
        raise InputError("No site has enough labelled scans. Run 'octfl site check' at a site that should have them.")
    if trusted := [site for site in settings.trusted_sites if site in lacking]:
        raise InputError(f"'trusted_sites' names '{trusted[0]}', which has too few labels to train on. Take it out.")
    if (settings.min_sites or 0) > len(federation._counted):
        raise InputError(
            f"'min_sites' is {settings.min_sites}, and sites without labels ({', '.join(lacking)}) do not count "
            f"towards it in this method. Lower it to {len(federation._counted)}."
        )


def note_on_labels(federation: Federation, method: str, uses_unlabelled: bool) -> list[str]:
    """Warn of the sites that lack labels, and return that as a note for the report."""
    if not (names := ", ".join(federation._without_labels)):
        return []
    note = (
        f"{names} had too few labels to be judged or scored, and took part with unlabelled scans."
        if uses_unlabelled
        else f"{names} sat out, with too few labels for this run of {method}. sage and concord-fast can learn from "
        "unlabelled scans."
    )
    log.warning("%s", note)
    return [note]
