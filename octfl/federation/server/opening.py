"""Opening an attempt at a run: greeting the sites, and fixing once who takes part, the classes, and masking."""

from pathlib import Path
from typing import Any

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.federation.method import Method
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.server.channel import Channel
from octfl.federation.server.checkpoint import Checkpoint
from octfl.federation.server.joining import check_labelled, check_sites
from octfl.federation.server.masking import require_enough_to_mask
from octfl.federation.settings import RunSettings

MethodType = type[Method[Any, Any]]


def check_maskable(name: str, kind: MethodType, settings: RunSettings) -> None:
    """Refuse settings that demand secure aggregation of a method that needs each site's own replies."""
    if settings.secure_aggregation is not True or kind.can_mask(settings):
        return
    if kind.fits_mahalanobis_head(settings):
        why = f"{name} with 'mahalanobis_head' needs each site's own class means. Turn that off"
    else:
        why = f"{name} needs each site's own replies. Choose a method that only sums, such as concord-fast or fedavg"
    raise InputError(f"'secure_aggregation' is true, but {why}, or set 'secure_aggregation' to auto.")


def check_coarse_labels(name: str, kind: MethodType, settings: RunSettings) -> None:
    """Refuse a `class_map` with coarse labels for a method that needs one class for each scan."""
    mapping = settings.mapping
    if mapping.coarse_labels and not kind.takes_coarse_labels(settings):
        listed = ", ".join(f"'{label}' ({' or '.join(mapping.classes_of(label))})" for label in mapping.coarse_labels)
        subject = f"{name} with 'epsilon'" if settings.privacy_budget else name
        raise InputError(
            f"{subject} cannot use coarse labels, and 'class_map' has {listed}. Use label-check, concord-fast or "
            "concord, or merge those classes into one, or map such a label to null."
        )


def _wants_masks(kind: MethodType, settings: RunSettings, sites: int, decided: bool | None) -> bool:
    """Whether the run is to be masked. What a run has `decided` before never changes."""
    wanted = settings.secure_aggregation
    if decided and not kind.can_mask(settings):
        raise InputError("The run began with secure aggregation, which these settings rule out. Start a new run.")
    if decided is not None and wanted not in ("auto", decided):
        raise InputError(
            f"The run began {'with' if decided else 'without'} secure aggregation, and keeps to that. Resume it with "
            "secure_aggregation=auto, or start a new run."
        )
    if decided is not None:
        return decided
    if wanted == "auto":
        return kind.can_mask(settings) and settings.quorum(sites) >= FEWEST_SITES
    if wanted and sites < FEWEST_SITES:
        raise InputError(
            f"Secure aggregation needs at least {FEWEST_SITES} sites, and the run has {sites}. Add a site, or set "
            "'secure_aggregation' to auto."
        )
    return wanted


def open_run(kind: MethodType, checkpoint: Checkpoint, channel: Channel, folder: Path) -> None:
    """Greet the sites, and complete the checkpoint of a new run.

    Afterwards the channel's settings hold the run's classes, and `secure_aggregation` as true or false.
    """
    chosen = channel.settings
    check_maskable(checkpoint.method, kind, chosen)
    check_coarse_labels(checkpoint.method, kind, chosen)
    masked = _wants_masks(kind, chosen, len(channel.roster.all_sites), checkpoint.masked)
    channel.settings = chosen.model_copy(update={"secure_aggregation": masked})
    if checkpoint.history:
        channel.audit = dict(checkpoint.history[-1].audit)
        channel.greet(channel.roster.all_sites)
    else:
        _enrol_sites(kind, checkpoint, channel)
        _decide_on_masks(checkpoint, channel, folder, optional=chosen.secure_aggregation == "auto")
        checkpoint.settings = chosen.model_copy(update={"classes": channel.settings.classes}).model_dump()


def _enrol_sites(kind: MethodType, checkpoint: Checkpoint, channel: Channel) -> None:
    """Make the sites that answer the hello the run's sites, and their classes its classes."""
    roster = channel.roster
    settings = channel.settings
    check_sites(settings, roster.all_sites)
    greetings = {site: roster.greetings[site] for site in channel.greet(roster.all_sites)}
    for site in sorted(settings.trusted_sites):
        if site not in greetings:
            raise RunError(f"The trusted site {site} cannot take part. {roster.describe_missing()}")

    checkpoint.samples = {site: greeting.samples for site, greeting in greetings.items()}
    checkpoint.without_labels = [site for site, greeting in greetings.items() if greeting.lacks_labels]
    checkpoint.without_patient_ids = [site for site, greeting in greetings.items() if greeting.lacks_patient_ids]
    roster.enrol(checkpoint.samples, checkpoint.without_labels)
    if not kind.only_reads:
        check_labelled(roster, settings)

    classes = kind.run_classes(settings, {site: greeting.classes for site, greeting in greetings.items()})
    channel.settings = settings.model_copy(update={"classes": classes})
    kind.check(channel.settings, roster.all_sites if kind.uses_unlabelled(settings) else roster.sites_with_labels)


def _decide_on_masks(checkpoint: Checkpoint, channel: Channel, folder: Path, *, optional: bool) -> None:
    """Decide once, and store that before any site is asked for a sum, so that a run never falls back to plain sums."""
    roster = channel.roster
    masked = channel.settings.secure_aggregation is True
    if masked and optional and checkpoint.masked is None and len(roster.quorum_sites) < FEWEST_SITES:
        log.warning("Secure aggregation is off, since only %s can train.", ", ".join(roster.quorum_sites))
        masked = False
    if masked:
        require_enough_to_mask(roster, roster.quorum_sites)
        log.info("Secure aggregation is on")
    channel.settings = channel.settings.model_copy(update={"secure_aggregation": masked})
    checkpoint.masked = masked
    checkpoint.save(folder)
