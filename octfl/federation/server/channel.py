"""The coordinator's end of the exchange: it sends requests, checks the replies, and tells the roster who failed."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from octfl.common.errors import RunError
from octfl.common.progress import log
from octfl.federation.privacy.gate import Gate, is_finite
from octfl.federation.protocol.messages import HELLO, AuditStatus, Hello, Request, Response
from octfl.federation.protocol.records import OtherProtocol, Record, decode, encode
from octfl.federation.server.attendance import Attendance
from octfl.federation.server.roster import Roster
from octfl.federation.settings import RunSettings
from octfl.federation.step import ReplyT, RequestT, Step

_LEAST_SECONDS_TO_GREET = 600  # a site first has to start up and read its data


class Channel:
    """One attempt's requests to the sites of a run.

    Attributes:
        settings: What every request carries.
        audit: Each site's latest audit status.
    """

    def __init__(self, attendance: Attendance, roster: Roster, run: str, method: str, settings: RunSettings) -> None:
        self.attendance = attendance
        self.roster = roster
        self.settings = settings
        self.audit: dict[str, AuditStatus] = {}
        self._run = run
        self._method = method
        self._attempt = secrets.token_hex(8)

    def require_quorum(self) -> None:
        """Raise `SitesMissing` if fewer sites than `min_sites` are left in this round."""
        self.roster.require_quorum(self.settings.quorum(len(self.roster.quorum_sites)))

    def gate_for(self, request: Record) -> Gate:
        """The gate that a reply to `request` must pass."""
        return Gate.after(request, self.settings.dimensions())

    def greet(self, sites: Iterable[str]) -> list[str]:
        """Have `sites` read their data, and put their greetings on the roster. Returns those that have answered."""
        last_seen = {site: status.hash for site, status in self.audit.items()}
        hellos = {site: Hello(last_entry=last_seen.get(site)) for site in sites}
        responses = self._exchange(HELLO, hellos, max(self.settings.deadline, _LEAST_SECONDS_TO_GREET))
        greeted = []
        for site, response in responses.items():
            if response.failure == "audit" and site in last_seen:
                raise RunError(
                    f"The audit log of {site} lacks entries that this run has seen, or does not verify. Restore its "
                    "state folder from the latest backup and resume, or start a new run."
                )
            if response.failure:
                continue
            if response.greeting is None:
                self.roster.reject(site)
            elif response.greeting.key is None:
                self.roster.missing[site] = "it has sent no key for secure aggregation"
            else:
                self.roster.greetings[site] = response.greeting
                greeted.append(site)
        self.require_quorum()
        return greeted

    def replies(self, step: Step[RequestT, ReplyT], requests: Mapping[str, RequestT]) -> dict[str, ReplyT]:
        """Have each named site run `step`, and return the valid replies. The other sites become missing."""
        replies = {}
        for site, body in self.bodies(step.name, requests).items():
            try:
                reply = self.gate_for(requests[site]).apply(step.reply_type.model_validate(body))
            except ValueError:
                self.roster.reject(site)
                continue
            if is_finite(reply):
                replies[site] = reply
            else:
                self.roster.missing[site] = "its reply holds numbers that are not finite (lower 'learning_rate')"
        return replies

    def bodies(self, step: str, requests: Mapping[str, Record]) -> dict[str, dict[str, Any]]:
        """Send the requests, and return the unchecked bodies of the responses that report no failure."""
        responses = self._exchange(step, requests, self.settings.deadline)
        return {site: response.body for site, response in responses.items() if not response.failure}

    def _exchange(self, step: str, requests: Mapping[str, Record], deadline: float) -> dict[str, Response]:
        """Send the requests, and return every readable response. A site that fails or gives none becomes missing."""
        requests = {site: body for site, body in requests.items() if site not in self.roster.missing}
        distinct = {id(body): body for body in requests.values()}  # sites with the same request share one copy
        encoded = {key: self._encode(step, body) for key, body in distinct.items()}
        messages = {site: encoded[id(body)] for site, body in requests.items()}
        answers = self.attendance.exchange(messages, deadline) if messages else {}
        responses = {}
        for site in sorted(messages):
            response = self._read(site, answers.pop(site, None))
            if response:
                responses[site] = response
        return responses

    def _read(self, site: str, answer: bytes | None) -> Response | None:
        missing = self.roster.missing
        if answer is None:
            missing[site] = self.attendance.why_silent(site)
            return None
        try:
            response = decode(answer, Response)
        except OtherProtocol as mismatch:
            missing[site] = mismatch.describe(other="it", own="the coordinator")
            log.warning("%s cannot take part: %s.", site, missing[site])
            return None
        except ValueError:
            missing[site] = "its reply cannot be read"
            return None
        if response.failure:
            missing[site] = response.describe_failure()
        elif response.audit:
            self.audit[site] = response.audit
        return response

    def _encode(self, step: str, body: Record) -> bytes:
        request = Request(
            run=self._run,
            attempt=self._attempt,
            method=self._method,
            settings=self.settings.model_dump(),
            round=self.roster.round,
            step=step,
            body=body.model_dump(),
        )
        return encode(request)
