"""The site's end of the exchange: bytes in, bytes out, under either engine."""

import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from octfl.audit.identity import record_source
from octfl.audit.log import require_entry
from octfl.common.errors import InputError
from octfl.common.startup import importing
from octfl.data.records import BAND, Inventory
from octfl.federation.client import frozen_encoder, scoring
from octfl.federation.client.closing import close
from octfl.federation.client.failures import Failed, failing_as, log_error, response_to
from octfl.federation.client.greeting import describe_data
from octfl.federation.client.inventory import site_inventory
from octfl.federation.client.masking import SiteMasks
from octfl.federation.client.outbox import log_message
from octfl.federation.client.session import Session
from octfl.federation.client.turns import turn
from octfl.federation.config import SiteConfig
from octfl.federation.evaluation import training_runs
from octfl.federation.method import Method
from octfl.federation.personalization import heads
from octfl.federation.privacy.budget import require_patient_ids, within_budget
from octfl.federation.protocol.messages import HELLO, Greeting, Hello, Refusal, Request, Response
from octfl.federation.protocol.records import OtherProtocol, decode, encode
from octfl.federation.protocol.sums import REVEAL
from octfl.federation.settings import Settings, TrainingSettings
from octfl.federation.step import Step
from octfl.storage.files import usable_cores
from octfl.storage.validation import validated
from octfl.training.device import use_threads

MethodType = type[Method[Any, Any]]
_IMPORTING = threading.Lock()  # sites can be threads, and MONAI's modules import each other


def _read_request(message: bytes) -> Request:
    with failing_as("version"):
        try:
            return decode(message, Request)
        except OtherProtocol as mismatch:
            problem = mismatch.describe(other="The coordinator", own="this site")
            raise InputError(f"{problem}.") from None


def _on_frozen_trunk(settings: Settings) -> bool:
    return isinstance(settings, TrainingSettings) and settings.on_frozen_trunk


def _find_step(method: MethodType, settings: Settings, request: Request) -> Step[Any, Any]:
    head_steps = heads.STEPS if method.fits_mahalanobis_head(settings) else ()
    encoder_steps = frozen_encoder.STEPS if _on_frozen_trunk(settings) else ()
    for step in (*method.steps, *head_steps, *encoder_steps, *scoring.STEPS, *training_runs.STEPS, close):
        if step.name == request.step:
            return step
    raise Failed("version") from InputError(
        f"The job asks for the step '{request.step}' of {request.method}, which this site's octfl does not have. "
        "The coordinator and the site need the same version of this method."
    )


class SiteRuntime:
    """A site's handler for one job's requests. No exception's text gets out; it goes to `STATE/errors.log`."""

    def __init__(
        self,
        name: str,
        config: SiteConfig,
        find_method: Callable[[str], MethodType],
        kit: Path | None = None,
        inventory: Inventory | None = None,
    ) -> None:
        """`kit` is the `startup/` folder of the site's kit. A simulated one has none, and may bring its `inventory`."""
        self._name = name
        self._config = config
        self._find_method = find_method
        self._kit = kit
        self._given_inventory = inventory
        self._inventory: Inventory | None = None
        self._session: Session | None = None
        self._last_entry: str | None = None

    def handle(self, message: bytes) -> bytes:
        """Run the step that `message` asks for, and return what may leave the site."""
        request = None
        try:
            self._config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            request = _read_request(message)
            return self._send(self._respond(request), request)
        except Exception as error:
            self._session = None  # its memory may be half changed; the next request starts from the disk
            response = response_to(error)
            with suppress(OSError):
                log_error(self._config.state, error)
                return self._send(response, request)
            return encode(response)

    def _send(self, response: Response, request: Request | None) -> bytes:
        message = encode(response)
        log_message(self._config, request, response, message)
        return message

    def _respond(self, request: Request) -> Response:
        method, settings = self._accept_job(request)
        masks = SiteMasks(self._name, self._config.state, request.run, self._kit)
        if request.step == REVEAL:
            return Response(body=masks.reveal(request))
        threads = self._config.threads or settings.threads or usable_cores()
        use_threads(threads)
        with turn(self._config.turns, threads):
            if request.step == HELLO:
                return Response(greeting=self._greet(request, method, settings, masks))
            return self._run_step(request, method, settings, masks)

    def _accept_job(self, request: Request) -> tuple[MethodType, Settings]:
        """The job's method and settings, if the site's policy allows them."""
        config = self._config
        if config.allowed_methods is not None and request.method not in config.allowed_methods:
            raise Failed("method") from InputError(f"'{request.method}' is not in allowed_methods.")
        with failing_as("version"):
            method = self._find_method(request.method)
            settings = validated(method.settings_type, request.settings, "The job")
        masked = settings.secure_aggregation is True
        if config.require_secure_aggregation and not masked:
            raise Refusal("unmasked", "The job does not use secure aggregation, which site.yaml requires.")
        if masked and not method.can_mask(settings):
            raise Refusal("clear", f"The job is masked, but {request.method} needs replies in the clear.")
        return method, settings

    def _read_data(self, settings: Settings) -> Inventory:
        if self._inventory is None:
            private = settings.privacy_budget is not None
            with failing_as("data"):
                self._inventory = self._given_inventory or site_inventory(
                    self._config, settings.preparation, private=private
                )
            record_source(self._config.state, self._inventory, self._config.cache_folder)
        return self._inventory

    def _greet(self, request: Request, method: MethodType, settings: Settings, masks: SiteMasks) -> Greeting:
        with failing_as("version"):
            hello = Hello.model_validate(request.body)
        self._last_entry = hello.last_entry or self._last_entry
        require_entry(self._config.state, self._last_entry)
        with within_budget(self._config, request.run, method, settings) as private_gate:
            pass  # a refusal comes before any scan is read; the budget is charged only when the run opens
        inventory = self._read_data(settings)
        if settings.preparation != BAND or (_on_frozen_trunk(settings) and settings.view_augmentations()):
            with _IMPORTING, importing():  # MONAI loads now, so that no round's deadline pays for it
                import_module("octfl.data.preprocess.augment")
        if private_gate:
            require_patient_ids(inventory)
            greeting = Greeting()
        else:
            greeting = describe_data(
                self._config, inventory, settings, uses_unlabelled=method.uses_unlabelled(settings)
            )
        greeting.key = masks.signed_key()
        return greeting

    def _run_step(self, request: Request, method: MethodType, settings: Settings, masks: SiteMasks) -> Response:
        step = _find_step(method, settings, request)
        inventory = self._read_data(settings)
        with FileLock(self._config.state / "runs" / request.run / "lock"):
            if self._session is None or self._session.attempt != (request.run, request.attempt):
                require_entry(self._config.state, self._last_entry)
                self._session = Session(self._name, self._config, request, method, settings, inventory)
            response = self._session.run_step(step, request, masks)
            self._last_entry = self._session.site.labels.head.hash
            return response
