"""The coordinator's end of the exchange: ask some sites to do a step, and get their checked replies."""

import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.common.seeds import draw_seed, stream
from octfl.federation.client.site import Site
from octfl.federation.config import CoordinatorConfig
from octfl.federation.privacy.gate import Census, Gate, is_finite
from octfl.federation.protocol.features import OPTIONAL_STEPS, Hello, lacking, optional_steps, supported_by
from octfl.federation.protocol.messages import HELLO, AuditStatus, Greeting, Request, Response, Sha256
from octfl.federation.protocol.records import Empty, Record, decode, encode
from octfl.federation.protocol.sums import SignedKey
from octfl.federation.protocol.vector import Layout
from octfl.federation.server.attendance import SitesMissing, why_silent, will_wait
from octfl.federation.server.masking import MaskedSums, Sum
from octfl.federation.server.public_images import public_images
from octfl.federation.settings import Settings
from octfl.federation.step import ReplyT, RequestT, Step
from octfl.models.continuing import Start, continued, earlier_model
from octfl.models.weights import Weights, initial_weights
from octfl.training.device import Compute, choose_compute
from octfl.training.networks import Networks

_LEAST_SECONDS_TO_GREET = 600  # a site first has to start up and read its data


class Link(Protocol):
    """An engine's connection to the sites."""

    def sites(self) -> list[str]:
        """The sites that the job reaches."""

    def exchange(self, messages: Mapping[str, bytes], deadline: float) -> dict[str, bytes]:
        """Deliver each message, and return the answers that come within `deadline` seconds."""


class Closing(Record):
    """The hash of the final model, if the method trains one."""

    model: Sha256 | None


@Step
def close(site: Site[Any], request: Closing) -> Empty:
    """Log the end of the run."""
    site.labels.close(request.model)
    return Empty()


class Federation:
    """The sites of a run, as a method sees them.

    Attributes:
        sites: The run's sites, by name, but for those that lack labels.
        missing: The sites that have dropped out of this round, and why. They are asked again in the next.
        missed_before: The sites that dropped out of the round before.
        samples: Each site's number of scans.
        audit: Each site's latest audit status.
        measures: The method's own metrics for this round.
        start_notes: What the report says of the model that training went on from.
        hellos: The body of each site's latest answer to the hello.
    """

    def __init__(self, link: Link, config: CoordinatorConfig, run: str, method: str, settings: Settings) -> None:
        self._link, self._config, self._run, self._method = link, config, run, method
        self._attempt = secrets.token_hex(8)
        self.settings = settings
        self.sites = sorted(link.sites())
        self._without_labels: list[str] = []
        self._labels_needed = True
        self.audit: dict[str, AuditStatus] = {}
        self.samples: dict[str, int] = {}
        self.start_notes: list[str] = []
        self._too_old: dict[str, str] = {}
        self._ungreeted: set[str] = set()
        self._optional_steps: dict[str, list[str]] = {}
        self.hellos: dict[str, dict[str, Any]] = {}
        self._wants_keys = False
        self._keys: dict[str, SignedKey] = {}
        self._masks: MaskedSums | None = None
        self.begin_round(0, [])

    @property
    def masked(self) -> bool:
        """Whether the run's sums are taken by secure aggregation."""
        return self._masks is not None

    @property
    def classes(self) -> list[str]:
        """The run's classes."""
        return self.settings.classes or []

    @property
    def _everyone(self) -> list[str]:
        """The run's sites, with or without labels."""
        return sorted(self.sites + self._without_labels)

    @property
    def _counted(self) -> list[str]:
        """The sites that count towards `min_sites`: those that can do all of the method's steps."""
        return self.sites if self._labels_needed else self._everyone

    def _saying(self, word: str) -> list[str]:
        """The sites whose answer to the hello has that flag."""
        return [site for site in self._everyone if self.hellos.get(site, {}).get(word) is True]

    @property
    def _with_cases(self) -> list[str]:
        """The sites at which some slices got their label together."""
        return [site for site in self._saying("cases") if site in self.sites]

    @cached_property
    def compute(self) -> Compute:
        """The coordinator's own device."""
        return choose_compute(self._config.device)

    @cached_property
    def model(self) -> Networks:
        """A function from weights to the network that holds them, on the coordinator's device."""
        return Networks(self.settings.backbone, len(self.classes), self.compute)

    def begin_round(self, number: int, missed_before: Iterable[str]) -> None:
        """Start a round, in which every site is asked again unless its octfl is too old."""
        self.round, self.missed_before = number, set(missed_before)
        self.missing = {site: why for site, why in self._too_old.items() if site in self._everyone}
        self.measures: dict[str, Any] = {}

    def rng(self, purpose: str) -> np.random.Generator:
        """The coordinator's random stream for one purpose in this round."""
        return stream(self.settings.seed, "", self.round, purpose)

    def weights_source(self, name: str) -> str | Path:
        """The file that a job's name for some weights stands for, or the name itself if it is built in."""
        return self._config.source("weights", name)

    def starting_model(self, *, keep_head: bool = True) -> Start:
        """What the setting `weights` stands for. A method that brings its own head turns `keep_head` off."""
        settings, remedy = self.settings, "Set 'weights' to a local file, or to 'none' to start from random weights."
        source, seed = self.weights_source(settings.weights), draw_seed(stream(settings.seed, "weights"))
        if folder := earlier_model(source):
            start = continued(folder, settings.backbone, self.classes, settings.preparation, seed, keep_head=keep_head)
        else:
            start = Start(
                initial_weights(
                    settings.backbone, len(self.classes), source, seed, remedy=remedy, size=settings.image_size
                )
            )
        self.start_notes = list(start.notes)
        return start

    def initial_weights(self) -> Weights:
        """The weights that training starts from. They are the same for every method."""
        return self.starting_model().weights

    def public_images(self, name: str, most: int) -> np.ndarray:
        """Prepared scans that belong to no site, (N, H, W) in uint8, by the name that a job uses for them."""
        return public_images(self._config, name, self.settings, most)

    def greet(self, needed: list[str]) -> dict[str, Greeting]:
        """Have every site read its data, and say which classes it holds and which of the `needed` features it has."""
        deadline = max(self.settings.deadline, _LEAST_SECONDS_TO_GREET)
        seen = {site: status.hash for site, status in self.audit.items()}
        hello = partial(Hello, features=needed, optional_steps=OPTIONAL_STEPS, masks=self._wants_keys)
        responses = self._exchange(HELLO, {site: hello(last_entry=seen.get(site)) for site in self._everyone}, deadline)
        for site, response in responses.items():
            if response.failure == "audit" and site in seen:
                raise RunError(
                    f"The audit log of {site} lacks entries that this run has seen, or does not verify. Restore its "
                    "state folder from the latest backup and resume, or start a new run."
                )
            if not response.failure:
                self.hellos[site], self._optional_steps[site] = response.body, optional_steps(response.body)
            with suppress(ValueError):
                self._keys[site] = SignedKey.model_validate(response.body.get("key"))
            if absent := lacking(needed, supported_by(response, needed)):
                self._too_old[site] = f"its octfl lacks {absent} (install the coordinator's version there)"
                log.warning("%s cannot take part: %s.", site, self._too_old[site])
                if not response.failure:
                    self._tell_first_release(site, absent)
        self.missing |= self._too_old
        self._ungreeted = self.missing.keys() - self._too_old.keys()
        self._require_quorum()
        return {site: r.greeting for site, r in responses.items() if r.greeting and site not in self.missing}

    def _owes_greeting(self, arrived: list[str]) -> list[str]:
        """The sites whose hello failed, and those that have `arrived` with a new process, perhaps of a newer octfl."""
        for site in arrived:
            if self._too_old.pop(site, None):
                del self.missing[site]
        return [site for site in self._everyone if site in arrived or site in self._ungreeted]

    def _tell_first_release(self, site: str, absent: str) -> None:
        """Put what a site of release 0.1.0 lacks into its errors.log, where it quotes any unknown setting's name."""
        notice = {f"for {absent}, which needs a newer octfl here": True}
        self._link.exchange({site: self._encode(HELLO, Empty(), notice)}, self.settings.deadline)

    def ask(self, step: Step[RequestT, ReplyT], requests: Mapping[str, RequestT]) -> dict[str, ReplyT]:
        """Have each named site do `step` with its request. Returns the sound replies, in order of name.

        A site that fails, is late, or sends a malformed or non-finite reply is left out of the rest of the round.

        Raises:
            RunError: Fewer than `min_sites` are left.
        """
        replies = self._replies(step, requests)
        self._require_quorum()
        return replies

    def sum(
        self,
        step: Step[RequestT, ReplyT],
        request: RequestT,
        sites: Iterable[str] | None = None,
        *,
        items: int = 0,
        census: Census | None = None,
    ) -> Sum[ReplyT]:
        """Have `sites`, by default all, do `step`, and add up their replies: under masks, if the run is masked.

        Under masks, a round's later sums are all over the sites that answered its first, whatever `sites` says. The
        steps that sites without labels can do too have a list of their own.

        Args:
            items: The length of each list in the reply.
            census: Under masks, it has the rule on patients hold for the total, and not for each site.

        Raises:
            SumLost: One of those sites is lost.
            RunError: Too few sites are left.
        """
        sites = self.sites if sites is None else sites
        if self._masks:
            return self._masks.sum(step, request, sites, items, census)
        replies = self._replies(step, dict.fromkeys(sites, request))
        for site, reply in list(replies.items()):
            if any(isinstance(value, list) and len(value) != items for _, value in reply):
                self.reject(site)
                del replies[site]
        self._require_quorum()
        gate = Gate.after(request, self.settings.dimensions())
        return Sum(replies, lambda: Layout(step.reply_type, gate, items).add(replies.values()))

    def _ask_those_able(self, step: Step[RequestT, ReplyT], request: RequestT) -> dict[str, ReplyT]:
        """Ask the sites that have an optional step. One that fails at it is only warned of, and is not missing."""
        able = [site for site, steps in self._optional_steps.items() if step.name in steps and site in self.sites]
        missing = dict(self.missing)
        replies = self._replies(step, dict.fromkeys(able, request))
        for site in sorted(self.missing.keys() - missing.keys()):
            log.warning("The run does without the step %s at %s: %s.", step.name, site, self.missing.pop(site))
        return replies

    def _replies(self, step: Step[RequestT, ReplyT], requests: Mapping[str, RequestT]) -> dict[str, ReplyT]:
        replies = {}
        for site, body in self._bodies(step.name, requests).items():
            try:
                gate = Gate.after(requests[site], self.settings.dimensions())
                reply = gate.release(step.reply_type.model_validate(body))
            except ValueError:
                self.reject(site)
                continue
            if is_finite(reply):
                replies[site] = reply
            else:
                self.missing[site] = "its reply holds numbers that are not finite (lower 'learning_rate')"
        return replies

    def reject(self, site: str) -> None:
        """Leave a site out of the rest of the round, for a reply of the wrong shape."""
        self.missing[site] = "its reply has the wrong fields or shapes"

    def ask_all(self, step: Step[RequestT, ReplyT], request: RequestT) -> dict[str, ReplyT]:
        """`ask` every site, with one request."""
        return self.ask(step, dict.fromkeys(self.sites, request))

    def _bodies(self, step: str, requests: Mapping[str, Record]) -> dict[str, dict[str, Any]]:
        """The bodies of the answers that report no failure."""
        responses = self._exchange(step, requests, self.settings.deadline)
        return {site: response.body for site, response in responses.items() if not response.failure}

    def _exchange(self, step: str, requests: Mapping[str, Record], deadline: float) -> dict[str, Response]:
        """Send the requests and return every readable answer. A site that fails or gives none becomes missing."""
        settings = self.settings._for_sites() | ({"secure_aggregation": True} if self.masked else {})
        encoded: dict[int, bytes] = {}  # sites that get one request share one copy of it
        messages = {}
        for site, body in requests.items():
            if site not in self.missing:
                if id(body) not in encoded:
                    encoded[id(body)] = self._encode(step, body, settings)
                messages[site] = encoded[id(body)]
        answers = self._link.exchange(messages, deadline) if messages else {}
        responses = {}
        for site in sorted(messages):
            if site not in answers:
                self.missing[site] = why_silent(self._link, site)
                continue
            try:
                response = decode(answers.pop(site), Response)
            except (ValueError, InputError):
                self.missing[site] = "its reply cannot be read (install the coordinator's version of octfl there)"
                continue
            if why := response.why_failed():
                self.missing[site] = why
            elif response.audit:
                self.audit[site] = response.audit
            responses[site] = response
        return responses

    def _encode(self, step: str, body: Record, settings: dict[str, Any]) -> bytes:
        return encode(
            Request(
                run=self._run,
                attempt=self._attempt,
                method=self._method,
                settings=settings,
                round=self.round,
                step=step,
                body=body.model_dump(),
            )
        )

    def _when(self) -> str:
        return f"In round {self.round}" if self.round else "Before training"

    def _will_wait(self) -> bool:
        return will_wait(self._link)

    def _require_quorum(self) -> None:
        sites = self._counted
        needed, present = self.settings.quorum(len(sites)), len(set(sites) - self.missing.keys())
        if present < needed:
            raise SitesMissing(
                f"{self._when()}, only {present} of {len(sites)} sites answered, and 'min_sites' is {needed}. "
                f"{self.who_is_missing()}"
            )

    def who_is_missing(self) -> str:
        """Sentences that name this round's missing sites, by reason."""
        reasons = dict.fromkeys(self.missing.values())
        return " ".join(f"{', '.join(s for s, r in self.missing.items() if r == why)}: {why}." for why in reasons)
