"""A step's way in and out of a site: the terms of its request, and its reply through the gate and under masks."""

from functools import partial
from typing import Any

from octfl.federation.client.masking import SiteMasks
from octfl.federation.client.patients import fewest_patients
from octfl.federation.client.site import Site
from octfl.federation.evaluation import evaluate, score_site
from octfl.federation.privacy.gate import Gate
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.protocol.messages import Refusal, Request
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.sums import MaskedRequest, Terms
from octfl.federation.protocol.vector import summed_fields
from octfl.federation.step import Step

_OWN_SCORES = (evaluate, score_site)


def admit(site: Site[Any], step: Step[Any, Any], request: Request, masks: SiteMasks) -> tuple[Record, Terms | None]:
    """The step's own request, and the terms on which its reply is to be masked, which the site is then told."""
    body, terms = request.body, None
    if site.settings.secure_aggregation is True and summed_fields(step.reply_type) and step not in _OWN_SCORES:
        if "masking" not in body:
            raise Refusal("clear", f"The job is masked, but asks for the reply to {step.name} in the clear.")
        masked = MaskedRequest.model_validate(body)
        body, terms = masks.unsealed(masked.request, masked.masking), masked.masking
    site.summed_with, site.census = (sorted(terms.keys), terms.census) if terms else ([], None)
    site.fewest_summed = FEWEST_SITES
    return step.request_type.model_validate(body), terms


def release(
    site: Site[Any], request: Request, body: Record, reply: Record, masks: SiteMasks, terms: Terms | None
) -> dict[str, Any]:
    """What may leave of the reply to `body`."""
    gate = Gate.after(
        body,
        site.settings.dimensions(),
        site.min_class_count,
        fewest_patients=partial(fewest_patients, site.groups, (site.labels.current, site.labels.given)),
        masked=bool(terms),
        census=site.census,
    )
    reply = gate.release(reply)
    return masks.cover(request, terms, reply, gate, site.fewest_summed) if terms else reply.model_dump()
