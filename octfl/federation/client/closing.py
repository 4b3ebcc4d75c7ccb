"""The step with which every run ends."""

from typing import Any

from octfl.federation.client.site import Site
from octfl.federation.protocol.messages import Closing
from octfl.federation.protocol.records import Empty
from octfl.federation.step import Step


@Step
def close(site: Site[Any], request: Closing) -> Empty:
    """Log the end of the run."""
    site.labels.close(request.model)
    return Empty()
