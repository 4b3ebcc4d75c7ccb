"""The round loop that every method and both engines share."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from octfl.common.errors import InputError, RunError
from octfl.common.progress import log
from octfl.federation.config import CoordinatorConfig
from octfl.federation.evaluation import CentralTest, Model, evaluate, require_finite_outputs, score_site
from octfl.federation.method import Method, State
from octfl.federation.personalization.heads import fit_heads, install_heads
from octfl.federation.personalization.scores import compare_heads
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.protocol.features import feature_names
from octfl.federation.protocol.sums import FEATURE
from octfl.federation.server.attendance import Attendance
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.federation.server.exchange import Closing, Federation, close
from octfl.federation.server.joining import agree_on_classes, check_labelled, check_sites, note_on_labels
from octfl.federation.server.masking import MaskedSums, may_mask, require_enough
from octfl.models.heads import head_name
from octfl.models.saved import model_hash

Observer = Callable[[Checkpoint, State], None]


class Run:
    """The coordinator's round loop, which takes a run from its checkpoint, empty or not, to its end."""

    def __init__(
        self,
        kind: type[Method[Any, Any]],
        checkpoint: Checkpoint,
        link: Attendance,
        config: CoordinatorConfig,
        folder: Path,
        only_sums: bool,
    ) -> None:
        """`only_sums` says that the method needs no site's own reply, so that the run can be masked."""
        self._only_sums = only_sums
        self._kind, self._checkpoint, self._config, self._folder = kind, checkpoint, config, folder
        settings = kind.settings_type.model_validate(checkpoint.settings)
        self._federation = Federation(link, config, checkpoint.run, checkpoint.method, settings)
        self._federation._labels_needed = not all(step._uses_unlabelled for step in kind.steps)
        self._attendance = link
        self._test: CentralTest | None = None
        self._clock = time.monotonic()

    def _greet_sites(self) -> None:
        federation, checkpoint = self._federation, self._checkpoint
        settings = federation.settings
        if checkpoint.masked and not self._only_sums:
            raise InputError("The run began with secure aggregation, which these settings rule out. Start a new run.")
        federation._wants_keys = self._only_sums and may_mask(settings, len(federation.sites), checkpoint.masked)
        declared = self._kind._required_features(settings) | (
            {FEATURE} if checkpoint.masked or settings.secure_aggregation is True else set()
        )
        needed = feature_names(checkpoint.method, settings._for_sites(), declared)
        if checkpoint.history:
            self._seat(checkpoint.samples)
            federation.audit = dict(checkpoint.history[-1].audit)
            federation.greet(needed)
            return
        check_sites(federation.settings, federation.sites)
        greetings = federation.greet(needed)
        if absent := sorted(set(federation.settings.trusted_sites) - greetings.keys()):
            raise RunError(f"The trusted site {absent[0]} cannot take part. {federation.who_is_missing()}")
        checkpoint.without_labels = [site for site in federation._saying("lacks_labels") if site in greetings]
        self._seat(greetings)
        check_labelled(federation)
        classes = agree_on_classes({site: g.classes for site, g in greetings.items()}, federation.settings.classes)
        federation.settings = federation.settings.model_copy(update={"classes": classes})
        taking_part = federation._everyone if self._kind._uses_unlabelled(settings) else federation.sites
        self._kind.check(federation.settings, taking_part)
        self._decide_on_masks()
        checkpoint.without_patient_ids = [s for s in greetings if federation.hellos[s].get("patient_ids") is False]
        checkpoint.samples = {site: greeting.samples for site, greeting in greetings.items()}
        checkpoint.settings = federation.settings.model_dump()

    def _seat(self, sites: Iterable[str]) -> None:
        """Divide the run's sites by whether they lacked labels when it began."""
        lacking = self._federation._without_labels = self._checkpoint.without_labels
        self._federation.sites = sorted(set(sites) - set(lacking))

    def _decide_on_masks(self) -> None:
        """Decide once, and store that before any site is asked for a sum, so that a run never falls back to plain."""
        federation, checkpoint = self._federation, self._checkpoint
        if checkpoint.masked or federation.settings.secure_aggregation is True:
            require_enough(federation, federation._counted)
        if checkpoint.masked is None:
            wanted = federation._wants_keys and len(federation._counted) >= FEWEST_SITES
            keyless = [site for site in federation._everyone if site not in federation._keys]
            checkpoint.masked = wanted and (not keyless or federation.settings.secure_aggregation is True)
            checkpoint.save(self._folder)
            if checkpoint.masked:
                log.info("Secure aggregation is on")
            elif wanted:
                log.warning("Secure aggregation is off, since the octfl of %s lacks it.", ", ".join(keyless))
            elif federation._wants_keys:
                log.warning("Secure aggregation is off, since only %s can train.", ", ".join(federation._counted))

    def _begin_round(self, number: int) -> None:
        missed = self._checkpoint.history[-1].missing
        self._federation.begin_round(number, missed)
        arrived = self._attendance.roll_call(self._federation, self._federation._everyone, missed)
        if any(not self._attendance.absence(site) for site in self._federation._owes_greeting(arrived)):
            self._greet_sites()

    def _record(self, state: State, *, scored: bool) -> RoundRecord:
        federation, held_back = self._federation, {}
        scored = scored and head_name(state.weights) != "projector"
        if scored and federation.settings.holdback:
            replies = federation.ask_all(evaluate, Model(weights=state.weights))
            held_back = {site: reply.table.rows for site, reply in replies.items()}
        test = self._test.score(state.weights, state._volume_rule()) if scored and self._test else None
        if federation.missing:
            log.warning("Left out of round %d: %s", federation.round, federation.who_is_missing())
        began, self._clock = self._clock, time.monotonic()
        return RoundRecord(
            round=federation.round,
            seconds=self._clock - began,
            missing=federation.missing,
            audit=federation.audit,
            measures=federation.measures,
            test=test,
            held_back=held_back,
        )

    def _save(self, record: RoundRecord, state: State, observe: Observer) -> None:
        self._checkpoint.history.append(record)
        self._checkpoint.state = state.model_dump()
        self._checkpoint.save(self._folder)
        self._attendance.round_saved()
        observe(self._checkpoint, state)

    def _note_cases(self, method: Method[Any, Any], state: State) -> None:
        if (sites := self._federation._with_cases) and not method._takes_cases():
            warning = (
                f"At {', '.join(sites)}, slices have the label of a whole volume or eye. {self._checkpoint.method} "
                "takes each slice on its own, so it treats the healthy-looking slices of a diseased eye as diseased or "
                "as mislabelled. concord and concord-fast learn from whole cases."
            )
            log.warning("%s", warning)
            state.note(warning)
        if self._test and self._test.cases:
            state.note("The test set has whole volumes or eyes, and each of them is scored once.")

    def _close(self, method: Method[Any, Any], state: State) -> None:
        """Close the method. The head is fitted first, on the last round's labels, which closing may release."""
        federation, settings = self._federation, self._federation.settings
        heads = fit_heads(federation, state) if settings.mahalanobis_head and method.trains else None
        method.close(state)
        if heads:
            local = install_heads(federation, state, heads)
            federation.measures |= compare_heads(heads, local, self._test, state.weights, settings.personal_scans)

    def _score_sites(self, method: Method[Any, Any], state: State, closing: RoundRecord) -> None:
        """Add each site's own score. It comes last, so that a site which fails at it has still closed its log."""
        if (supplied := method._site_counts(state)) is not None:
            closing.site_counts, closing.left_out = supplied, True
        elif method.trains and state.weights and head_name(state.weights) != "projector":
            closing.site_counts = self._federation._ask_those_able(score_site, Model(weights=state.weights))

    def finish(self, observe: Observer) -> tuple[State, RoundRecord]:
        """Do what is left, calling `observe` after each saved round. Returns the final state and closing record."""
        federation, checkpoint, config = self._federation, self._checkpoint, self._config
        federation.begin_round(len(checkpoint.history), [])
        sites = sorted(checkpoint.samples) or federation.sites
        self._attendance.roll_call(federation, sites, {}, opening=not checkpoint.history)
        self._greet_sites()
        if checkpoint.masked:
            federation._masks = MaskedSums(federation, self._folder)
        settings, federation.samples = federation.settings, checkpoint.samples
        rounds = settings.rounds if self._kind.trains else 0
        if config.test and rounds:
            self._test = CentralTest(config.test, config, settings)
        method = self._kind(federation, settings)
        if checkpoint.history:
            state = self._kind.state_type.model_validate(checkpoint.state)
        else:
            notes = note_on_labels(federation, checkpoint.method, self._kind._uses_unlabelled(settings))
            state = method.start()
            state.planned, state.notes = rounds, notes + federation.start_notes + state.notes
            self._note_cases(method, state)
            if federation.start_notes and settings.holdback:
                state.note("That model may have been trained on the held-back patients, which flatters their scores.")
            self._save(self._record(state, scored=False), state, observe)
        for number in range(len(checkpoint.history), rounds + 1):
            self._begin_round(number)
            method.round(state, number - 1)
            scored = number % settings.evaluate_every == 0 or number == rounds
            self._save(self._record(state, scored=scored), state, observe)

        self._begin_round(rounds + 1)
        if rounds:
            require_finite_outputs(federation.model, federation.compute, state.weights, settings)
        trained = model_hash(state.weights)
        self._close(method, state)
        final = model_hash(state.weights)
        federation.ask(close, dict.fromkeys(federation._everyone, Closing(model=final if rounds else None)))
        closing = self._record(state, scored=final != trained)
        if final == trained:
            closing.test, closing.held_back = checkpoint.history[-1].test, checkpoint.history[-1].held_back
        if self._test:
            closing.test_scores = self._test.in_detail(state.weights, state._volume_rule())
        self._score_sites(method, state, closing)
        return state, closing
