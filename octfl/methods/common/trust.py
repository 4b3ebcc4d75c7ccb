"""The override of verdicts on the sites in `trusted_sites`."""

from collections.abc import Collection, Mapping

from octfl.federation.method import Judgement

_OVERRIDE = {"verdict": "clean", "reason": "It is named in 'trusted_sites'."}


def override_trusted(judgements: Mapping[str, Judgement], trusted: Collection[str]) -> dict[str, Judgement]:
    """Judge the `trusted` sites as clean whatever their evidence, which stays on record."""
    return {
        site: judgement.model_copy(update=_OVERRIDE) if site in trusted else judgement
        for site, judgement in judgements.items()
    }
