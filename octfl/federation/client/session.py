"""A site's part in one attempt at a run: its scans and labels as the run sees them, and the steps run on them."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from octfl.audit.held_back import trained_on
from octfl.audit.identity import register
from octfl.audit.store import DataChanged, LabelStore
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.cases import patient_groups
from octfl.data.records import Inventory, Scan
from octfl.federation.client.closing import close
from octfl.federation.client.failures import Failed, failing_as, log_error
from octfl.federation.client.frozen_encoder import restore_features
from octfl.federation.client.holdback import HeldBack, tuning_patients
from octfl.federation.client.inventory import sitting_out, told_classes, unknown_labels, without_withdrawn
from octfl.federation.client.joining import fewest_scans
from octfl.federation.client.masking import SiteMasks
from octfl.federation.client.patients import fewest_patients
from octfl.federation.client.saved_rounds import SiteRounds
from octfl.federation.client.scan_order import in_order_of_run
from octfl.federation.client.site import Site
from octfl.federation.config import SiteConfig
from octfl.federation.method import Method
from octfl.federation.privacy.budget import within_budget
from octfl.federation.privacy.gate import Gate
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.privacy.private_gate import hash_alone
from octfl.federation.protocol.messages import AuditStatus, Refusal, Request, Response
from octfl.federation.protocol.records import Record
from octfl.federation.protocol.sums import MaskedRequest, Terms
from octfl.federation.settings import Settings
from octfl.federation.step import Step
from octfl.models.frozen import FROZEN
from octfl.models.saved import save_model
from octfl.models.weights import Weights
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder
from octfl.training.networks import Networks


class Session:
    """What a site holds in memory between steps. All that must outlast it is on disk.

    Attributes:
        attempt: The run, and the coordinator's attempt at it, that the session serves.
        site: What the method's steps see.
    """

    def __init__(
        self,
        name: str,
        config: SiteConfig,
        request: Request,
        method: type[Method[Any, Any]],
        settings: Settings,
        inventory: Inventory,
    ) -> None:
        """Open or reopen the request's run."""
        self.attempt = (request.run, request.attempt)
        self._name = name
        self._config = config
        self._run = request.run
        self._method_name = request.method
        self._method = method
        self._settings = settings
        self._classes = settings.classes or []
        self._rounds = SiteRounds(config.state, request.run)
        self._entered_round: int | None = None

        with failing_as("device"):
            compute = choose_compute(settings.device if config.device == "auto" else config.device)
        scans = self._scans_of_run(inventory)
        with failing_as("setup"):
            test_set = HeldBack(name, config, request.run, scans, register(config.state, name, scans), settings)
        groups = patient_groups(scans)
        tuning = tuning_patients(groups, test_set.mask, settings, name)
        labels = self._open_labels(scans, test_set, tuning)
        held_back = test_set.mask | tuning
        training_scans = list(compress(scans, ~held_back))
        held_back_scans = list(compress(scans, held_back))
        cache = config.open_cache()
        with failing_as("data"):  # the cache may have been trimmed or damaged since the inventory filled it
            prepare_scans(inventory.folder, scans, cache, settings.preparation)
        images = prepared_images(cache, settings.preparation, scans)
        training = np.flatnonzero(~held_back)
        embed = Embedder(inventory.folder, training_scans, cache, compute)
        if settings.network.startswith(FROZEN):  # layers this small are quicker in float32
            compute = replace(compute, autocast_type=None)
        self.site: Site[Any] = Site(
            name=name,
            settings=settings,
            classes=len(self._classes),
            min_class_count=0 if self._private_gate else config.min_class_count,
            head_statistics=config.head_statistics,
            images=compute.hold(images.select(training)),
            held_back=images.select(np.flatnonzero(held_back)),
            groups=groups[training],
            held_back_groups=groups[held_back],
            scans=training_scans,
            held_back_scans=held_back_scans,
            tuning=tuning[held_back],
            trained_on=partial(trained_on, config.state, training_scans + held_back_scans),
            labels=labels,
            compute=compute,
            model=Networks(settings.network, len(self._classes), compute),
            keep_model=self._keep_model,
            embed=embed,
            embed_held_back=replace(embed, scans=[scans[i] for i in np.flatnonzero(held_back)]),
        )

    def _scans_of_run(self, inventory: Inventory) -> list[Scan]:
        config = self._config
        with failing_as("data"):
            inventory = without_withdrawn(inventory, config)
        private = self._settings.privacy_budget is not None
        class_map = self._settings.mapping
        if not private and unknown_labels(told_classes(inventory, config), self._classes, class_map):
            raise DataChanged("The site holds a class that the run does not have.")
        warning = sitting_out(inventory, self._classes, class_map)
        if warning:
            self._warn(warning)
        with failing_as("setup"):
            return in_order_of_run(config.state, self._name, self._run, inventory.scans)

    def _warn(self, warning: str) -> None:
        log.warning("%s: %s", self._name, warning)
        log_error(self._config.state, InputError(warning))

    def _open_labels(self, scans: list[Scan], test_set: HeldBack, tuning: np.ndarray) -> LabelStore:
        """Log the run's opening, which charges a private run to the site's budget."""
        config = self._config
        labels = LabelStore(
            config.state,
            self._name,
            run=self._run,
            method=self._method_name,
            policy=config.label_edits,
            classes=self._classes,
            class_map=self._settings.mapping,
        )
        detail: dict[str, Any] = {
            "settings": self._settings.model_dump(),
            "loss_terms": self._method.loss_terms(self._settings),
        }
        if self._method.only_reads:
            detail["only_reads"] = True
        with failing_as("setup"), within_budget(config, self._run, self._method, self._settings) as private_gate:
            if private_gate:
                detail |= private_gate.open()
            test_set.lock()
            labels.open(scans, test_set.mask | tuning, detail)
        self._private_gate = private_gate
        for warning in labels.warnings:  # on real kits, nobody watches a job's own output
            log_error(config.state, InputError(warning))
        for warning in test_set.warnings:
            self._warn(warning)
        return labels

    def _keep_model(self, weights: Weights, head_kind: str, notes: dict[str, Any]) -> None:
        save_model(
            self._config.state / "models" / self._run,
            weights,
            backbone=self._settings.network,
            head=head_kind,
            classes=self._classes,
            preparation=self._settings.preparation,
            origin={"run": self._run, "method": self._method_name, **notes},
            class_map=self._settings.class_map,
        )

    def run_step(self, step: Step[Any, Any], request: Request, masks: SiteMasks) -> Response:
        """Run a step, and return what may leave of its reply."""
        site = self.site
        site.labels.require_consent()
        if self._private_gate and step is not close:
            self._private_gate.admit(step)  # before its request is read, so that the refusal gives the real cause
        if self._entered_round != request.round:
            self._enter_round(request.round)
        with failing_as("version"):
            body, terms = self._unwrap(step, request, masks)
        site.summed_with = sorted(terms.keys) if terms else []
        site.census = terms.census if terms else None
        site.fewest_summed = FEWEST_SITES if self._settings.secure_aggregation is True else 1

        memory_before = site.memory
        reply = self._compute_reply(step, body)
        if type(reply) is not step.reply_type:
            raise TypeError(f"The step {step.name} must reply with a {step.reply_type.__name__}.")
        if site.memory is not memory_before:
            self._rounds.save(request.round, site.labels.round_start, site.memory)
        if step is close:
            self._rounds.forget(request.round)

        gate = self._gate_for(body, masked=terms is not None)
        reply = gate.apply(reply)
        sent = masks.cover(request, terms, reply, gate, site.fewest_summed) if terms else reply.model_dump()
        return Response(audit=self._audit_status(closed=step is close), body=sent)

    def _enter_round(self, number: int) -> None:
        site = self.site
        began, memory = self._rounds.enter(number)
        site.labels.begin_round(number, began)
        site.begin_round(number, memory)
        restore_features(site)
        self._rounds.save(number, site.labels.round_start, memory)
        self._entered_round = number

    def _unwrap(self, step: Step[Any, Any], request: Request, masks: SiteMasks) -> tuple[Record, Terms | None]:
        """The step's own request, and the terms on which its reply is to be masked, if it is."""
        if not step.is_masked(self._settings):
            return step.request_type.model_validate(masks.unsealed(request.body)), None
        if "masking" not in request.body:
            raise Refusal("clear", f"The job asks for the reply to {step.name} in the clear, which must be masked.")
        masked = MaskedRequest.model_validate(request.body)
        return step.request_type.model_validate(masks.unsealed(masked.request)), masked.masking

    def _compute_reply(self, step: Step[Any, Any], body: Record) -> Record:
        if step is close:
            return step.run(self.site, body)
        if self._private_gate:
            return self._private_gate.run(step, self.site, body)
        self._require_enough_scans(step)
        return step.run(self.site, body)

    def _require_enough_scans(self, step: Step[Any, Any]) -> None:
        usable = int(self.site.labels.allowed.any(axis=1).sum())
        if self._method.only_reads:
            usable += len(self.site.held_back_scans)
        if step.works_without_labels:
            usable += len(self.site.unlabelled())
        needed = fewest_scans(self.site.min_class_count)
        if usable < needed:
            kind = "scans" if step.works_without_labels else "labelled scans"
            raise Failed("data") from InputError(
                f"Only {usable} {kind} are neither held back nor excluded, and a site needs {needed}. "
                "Add scans, or have the job lower 'holdback'."
            )

    def _gate_for(self, body: Record, *, masked: bool) -> Gate:
        site = self.site
        return Gate.after(
            body,
            site.settings.dimensions(),
            site.min_class_count,
            fewest_patients=partial(fewest_patients, site.groups, (site.labels.current, site.labels.given)),
            masked=masked,
            census=site.census,
        )

    def _audit_status(self, *, closed: bool) -> AuditStatus:
        labels = self.site.labels
        if self._private_gate:
            return hash_alone(labels, closed=closed)
        return AuditStatus(
            length=labels.head.length,
            hash=labels.head.hash,
            round_start=labels.round_start.length,
            labels=labels.hash,
            **labels.tally(),
        )
