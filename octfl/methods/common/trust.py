"""The override of verdicts on the sites in `trusted_sites`."""

from collections.abc import Collection, Mapping

from octfl.federation.method import Judgement

_OVERRIDE = {"verdict": "clean", "reason": "It is named in 'trusted_sites'."}


def override_trusted(judgements: Mapping[str, Judgement], trusted: Collection[str]) -> dict[str, Judgement]:
    """Call the `trusted` sites clean, whatever their evidence, which stays on record."""
    return {site: own.model_copy(update=_OVERRIDE) if site in trusted else own for site, own in judgements.items()}
