"""A site's part in one attempt at a run: its scans and labels as the run sees them, and the steps done on them."""

from typing import Any

import numpy as np

from octfl.audit.store import NO_LABEL, DataChanged, LabelStore
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.data.cache.decoding import prepare_scans, prepared_images
from octfl.data.records import Inventory, patient_groups
from octfl.federation.client.budget import within_budget
from octfl.federation.client.failures import Failed, failing_as, log_error
from octfl.federation.client.inventory import sitting_out, told_classes, without_withdrawn
from octfl.federation.client.joining import fewest_scans
from octfl.federation.client.masking import SiteMasks
from octfl.federation.client.private_gate import hash_alone
from octfl.federation.client.release import admit, release
from octfl.federation.client.saved_rounds import SiteRounds
from octfl.federation.client.scan_order import in_order_of_run
from octfl.federation.client.site import Site
from octfl.federation.config import SiteConfig
from octfl.federation.evaluation import hold_back
from octfl.federation.method import Method
from octfl.federation.protocol.messages import AuditStatus, Request, Response
from octfl.federation.server.exchange import close
from octfl.federation.settings import Settings
from octfl.federation.step import Step
from octfl.models.saved import save_model
from octfl.models.weights import Weights
from octfl.training.device import choose_compute
from octfl.training.embedding import Embedder
from octfl.training.networks import Networks


class Session:
    """What a site holds in memory between steps. All that must outlast it is on disk."""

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
        classes = settings.classes or []
        with failing_as("data"):
            inventory = without_withdrawn(inventory, config)
        if not (settings.privacy_budget or set(told_classes(inventory, config)) <= set(classes)):
            raise DataChanged("The site holds a class that the run does not have.")
        if warning := sitting_out(inventory, classes):
            log.warning("%s: %s", name, warning)
            log_error(config.state, InputError(warning))
        with failing_as("device"):
            compute = choose_compute(settings.device if config.device == "auto" else config.device)
        with failing_as("setup"):
            scans = in_order_of_run(config.state, name, request.run, inventory.scans)
        held = hold_back(scans, settings.holdback, settings.seed, name)
        labels = LabelStore(
            config.state, name, run=request.run, method=request.method, policy=config.label_edits, classes=classes
        )
        about = {"settings": settings.model_dump(), "loss_terms": method.loss_terms(settings)}
        with failing_as("setup"), within_budget(config, request.run, method, settings) as private:
            labels.open(scans, held, about | (private.open() if private else {}))
        for warning in labels.warnings:  # on real kits, nobody watches a job's own output
            log_error(config.state, InputError(warning))
        cache = config._open_cache()
        with failing_as("data"):  # the cache may have been trimmed or damaged since the inventory filled it
            prepare_scans(inventory.folder, scans, cache, settings.preparation)
        images = prepared_images(cache, settings.preparation, scans)
        used, groups = np.flatnonzero(~held), patient_groups(scans)

        def keep_model(weights: Weights, notes: dict[str, Any]) -> None:
            save_model(
                config.state / "models" / request.run,
                weights,
                backbone=settings.backbone,
                classes=classes,
                preparation=settings.preparation,
                origin={"run": request.run, "method": request.method, **notes},
            )

        self.site: Site[Any] = Site(
            name=name,
            settings=settings,
            classes=len(classes),
            min_class_count=0 if private else config.min_class_count,
            head_statistics=config.head_statistics,
            images=compute.hold(images.select(used)),
            held_back=images.select(np.flatnonzero(held)),
            groups=groups[used],
            held_back_groups=groups[held],
            labels=labels,
            compute=compute,
            model=Networks(settings.network, len(classes), compute),
            keep_model=keep_model,
            embed=Embedder(inventory.folder, [scans[i] for i in used], cache, compute),
        )
        self.attempt, self._private = (request.run, request.attempt), private
        self._rounds = SiteRounds(config.state, request.run)
        self._entered: int | None = None

    def do(self, step: Step[Any, Any], request: Request, masks: SiteMasks) -> Response:
        """Run a step, and return what may leave of its reply."""
        site, labels = self.site, self.site.labels
        labels.require_consent()
        private = self._private if step is not close else None
        if self._entered != request.round:
            began, site.memory = self._rounds.enter(request.round)
            labels.begin_round(request.round, began)
            self._rounds.save(request.round, labels.round_start, site.memory)
            self._entered, site.round, site.scratch = request.round, request.round, {}
        with failing_as("version"):
            body, terms = admit(site, step, request, masks)
        usable, least = (labels.given != NO_LABEL).sum(), fewest_scans(site.min_class_count)
        usable, kind = (
            (usable + len(site.unlabelled()), "scans") if step._uses_unlabelled else (usable, "labelled scans")
        )
        if usable < least and step is not close and not private:
            raise Failed("data") from InputError(
                f"Only {usable} {kind} are neither held back nor excluded, and a site needs {least}. "
                "Add scans, or have the job lower 'holdback'."
            )
        memory = site.memory
        reply = private.run(step, site, body) if private else step.run(site, body)
        if site.memory is not memory:
            self._rounds.save(request.round, labels.round_start, site.memory)
        if step is close:
            self._rounds.forget(request.round)
        if type(reply) is not step.reply_type:
            raise TypeError(f"The step {step.name} must reply with a {step.reply_type.__name__}.")
        position = {**labels.head._asdict(), "round_start": labels.round_start.length, "labels": labels.hash}
        audit = AuditStatus.model_validate(position | labels.tally())
        if self._private:
            audit = hash_alone(labels, closed=step is close)
        return Response(audit=audit, body=release(site, request, body, reply, masks, terms))
