"""What a site receives in a simulation, as the coordinator sent it and as the site reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import octfl
from octfl.federation.client.masking import SiteMasks
from octfl.federation.protocol.messages import Request
from octfl.federation.protocol.records import decode
from octfl.runs.local import LocalLink


@dataclass(frozen=True)
class Received:
    """The request of one masked step. The coordinator has it as `sent`, and only a site has it `unsealed`."""

    step: str
    sent: dict[str, Any]
    unsealed: dict[str, Any]


def simulate_and_record(federation: Path, run: Path, site: str, **settings: Any) -> list[Received]:
    """Run `concord-fast`, and return the requests of the masked steps that `site` received, in order."""
    with patch.object(LocalLink, "exchange", autospec=True, side_effect=LocalLink.exchange) as exchange:
        octfl.simulate(federation, out=run, method="concord-fast", engine="local", threads=1, **settings)
    received = []
    for call in exchange.call_args_list:
        _, messages, _ = call.args
        if site not in messages:
            continue
        request = decode(messages[site], Request)
        if "masking" in request.body:
            masks = SiteMasks(site, run / "sites" / site, request.run, kit=None)
            body = request.body["request"]
            received.append(Received(request.step, body, masks.unsealed(body)))
    return received
