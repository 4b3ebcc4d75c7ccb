"""The site's end of the exchange: bytes in, bytes out, under either engine."""

import threading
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
from octfl.federation.client.budget import within_budget
from octfl.federation.client.failures import Failed, failing_as, log_error, response_to
from octfl.federation.client.greeting import FindMethod, confirm_features, greet
from octfl.federation.client.inventory import site_inventory
from octfl.federation.client.masking import SiteMasks, require_masks
from octfl.federation.client.outbox import log_message
from octfl.federation.client.session import Session
from octfl.federation.client.turns import turn
from octfl.federation.config import SiteConfig
from octfl.federation.evaluation import evaluate, score_site
from octfl.federation.method import Method
from octfl.federation.personalization import heads
from octfl.federation.protocol.messages import HELLO, Request, Response
from octfl.federation.protocol.records import decode, encode
from octfl.federation.protocol.sums import REVEAL
from octfl.federation.server.exchange import close
from octfl.federation.step import Step
from octfl.storage.files import usable_cores
from octfl.storage.validation import validated
from octfl.training.device import use_threads

_IMPORTING = threading.Lock()  # sites can be threads, and MONAI's modules import each other


def _find_step(method: type[Method[Any, Any]], request: Request) -> Step[Any, Any]:
    steps = {step.name: step for step in (*method.steps, *heads.STEPS, evaluate, score_site, close)}
    if request.step not in steps:
        raise InputError(
            f"The job asks for the step '{request.step}' of {request.method}, which this site's octfl does not have. "
            "The coordinator and the site need the same version for this method."
        )
    return steps[request.step]


class SiteRuntime:
    """A site's handler for one job's requests. No exception's text gets out; it goes to `STATE/errors.log`."""

    def __init__(self, name: str, config: SiteConfig, find_method: FindMethod, kit: Path | None = None) -> None:
        """`kit` is the `startup/` folder of the site's kit. A simulated site has none."""
        self._name, self._config, self._find_method, self._kit = name, config, find_method, kit
        self._inventory: Inventory | None = None
        self._session: Session | None = None
        self._last_entry: str | None = None

    def handle(self, message: bytes) -> bytes:
        """Do the step that `message` asks for, and return what may leave the site."""
        request = None
        try:
            self._config.state.mkdir(mode=0o700, parents=True, exist_ok=True)
            with failing_as("version"):
                request = decode(message, Request)
            return self._send(self._respond(request), request)
        except Exception as error:
            self._session = None  # its memory may be half changed; the next request starts from the disk
            response = response_to(error)
            with suppress(OSError):
                log_error(self._config.state, error)
                return self._send(response, request)
            return encode(response)

    def _send(self, response: Response, request: Request | None) -> bytes:
        log_message(self._config, request, response, message := encode(response))
        return message

    def _respond(self, request: Request) -> Response:
        config = self._config
        if config.allowed_methods is not None and request.method not in config.allowed_methods:
            raise Failed("method") from InputError(f"'{request.method}' is not in allowed_methods.")
        masks = SiteMasks(self._name, config.state, request.run, self._kit)
        if request.step == REVEAL:
            return Response(body=masks.reveal(request))
        require_masks(config, request)
        with failing_as("version"):
            features = confirm_features(request, self._find_method) if request.step == HELLO else {}
            method = self._find_method(request.method)
            settings = validated(method.settings_type, {"secure_aggregation": False} | request.settings, "The job")
            step = None if request.step == HELLO else _find_step(method, request)
        if step is None:
            self._last_entry = request.body.get("last_entry") or self._last_entry
            require_entry(config.state, self._last_entry)
            with within_budget(config, request.run, method, settings):
                pass  # the refusal comes before any scan is read; the charge, when the run opens
        threads = config.threads or settings.threads or usable_cores()
        use_threads(threads)
        with turn(config.turns, threads):
            if self._inventory is None:
                with failing_as("data"):
                    self._inventory = site_inventory(
                        config, settings.preparation, private=bool(settings.privacy_budget)
                    )
                record_source(config.state, self._inventory, config.cache_folder)
            if step is None:
                if settings.preparation != BAND:
                    with _IMPORTING, importing():  # MONAI loads now, so that no round's deadline pays for it
                        import_module("octfl.data.preprocess.augment")
                if request.body.get("masks"):
                    features["key"] = masks.signed_key().model_dump()
                greeting, flags = greet(request, config, self._inventory, settings, method._uses_unlabelled(settings))
                return Response(greeting=greeting, body=features | flags)
            with FileLock(config.state / "runs" / request.run / "lock"):
                if self._session is None or self._session.attempt != (request.run, request.attempt):
                    require_entry(config.state, self._last_entry)
                    self._session = Session(self._name, config, request, method, settings, self._inventory)
                response = self._session.do(step, request, masks)
                self._last_entry = self._session.site.labels.head.hash
                return response
