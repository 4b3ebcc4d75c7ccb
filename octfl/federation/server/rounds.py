"""The round loop that every method and both engines share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from octfl.common.progress import log
from octfl.federation.client.closing import close
from octfl.federation.config import CoordinatorConfig
from octfl.federation.evaluation.threshold import referable_classes
from octfl.federation.evaluation.training_runs import evaluate_own_model, tune_threshold
from octfl.federation.method import Method, State
from octfl.federation.personalization.heads import fit_heads, install_heads
from octfl.federation.personalization.scores import compare_heads
from octfl.federation.protocol.messages import Closing
from octfl.federation.server.attendance import Attendance
from octfl.federation.server.central_test import CentralTest, require_finite_outputs
from octfl.federation.server.channel import Channel
from octfl.federation.server.checkpoint import Checkpoint, RoundRecord
from octfl.federation.server.federation import Federation
from octfl.federation.server.frozen_encoder import SharedEncoder
from octfl.federation.server.joining import note_on_labels
from octfl.federation.server.opening import open_run
from octfl.federation.server.roster import Roster
from octfl.federation.server.site_scores import can_be_scored, final_counts, held_back_tables
from octfl.federation.settings import StudySettings, TrainingSettings
from octfl.models.saved import model_hash

Observer = Callable[[Checkpoint, State], None]


class Run:
    """One attempt of the coordinator, which takes a run from its checkpoint, empty or not, to its end."""

    def __init__(
        self,
        kind: type[Method[Any, Any]],
        checkpoint: Checkpoint,
        attendance: Attendance,
        config: CoordinatorConfig,
        folder: Path,
    ) -> None:
        """Greet the sites, and load the test set if there is one."""
        self._checkpoint = checkpoint
        self._attendance = attendance
        self._folder = folder
        self._clock = time.monotonic()

        self._roster = Roster(attendance.sites(), labels_required=kind.requires_labels())
        if checkpoint.history:
            self._roster.enrol(checkpoint.samples, checkpoint.without_labels)
        self._roster.begin_round(len(checkpoint.history))
        attendance.roll_call(self._roster, {})

        chosen = kind.settings_type.model_validate(checkpoint.settings)
        if not checkpoint.history:
            chosen = kind.completed(chosen, config)
        self._channel = Channel(attendance, self._roster, checkpoint.run, checkpoint.method, chosen)
        open_run(kind, checkpoint, self._channel, folder)
        self._federation = Federation(self._channel, config, folder)
        self._settings = self._federation.settings
        if isinstance(self._settings, StudySettings) and self._settings.referable:
            referable_classes(self._settings.referable, self._federation.classes)  # a mistake shows before training
        self._method = kind(self._federation, self._settings)
        self._rounds = self._settings.planned_rounds if kind.trains else 0
        self._test = CentralTest(config.test, config, self._settings) if config.test and self._rounds else None

    def finish(self, observe: Observer) -> tuple[State, RoundRecord]:
        """Do what is left, calling `observe` after each saved round. Returns the final state and closing record."""
        if isinstance(self._settings, TrainingSettings) and self._settings.on_frozen_trunk:
            self._share_encoder(self._settings)
        if self._checkpoint.history:
            state = self._method.state_type.model_validate(self._checkpoint.state)
        else:
            state = self._start()
            self._save(self._record(state, scored=False), state, observe)
        for number in range(len(self._checkpoint.history), self._rounds + 1):
            self._begin_round(number)
            self._method.round(state, number - 1)
            self._save(self._record(state, scored=self._is_scored(number)), state, observe)
        return state, self._close(state)

    def _share_encoder(self, settings: TrainingSettings) -> None:
        """Load the frozen encoder, and in a new run have the sites compute their features and standardise them."""
        encoder = SharedEncoder(self._federation, settings, self._checkpoint.encoder)
        self._federation.encoder = encoder
        if not self._checkpoint.history:
            encoder.supply(self._learning_sites())
            self._checkpoint.encoder = encoder.description
        if self._test:
            self._test.use_features(encoder)

    def _learning_sites(self) -> list[str]:
        roster = self._roster
        return roster.all_sites if self._method.uses_unlabelled(self._settings) else roster.sites_with_labels

    def _is_scored(self, number: int) -> bool:
        interval = self._settings.evaluate_every if isinstance(self._settings, TrainingSettings) else 1
        return number == self._rounds or number % interval == 0

    def _start(self) -> State:
        """Do the work before training, and note for the report what limits the run."""
        method = self._method
        label_notes = note_on_labels(self._roster, self._checkpoint.method, method.uses_unlabelled(self._settings))
        state: State = method.start()
        state.planned = self._rounds
        state.earlier_runs = self._federation.earlier_runs
        state.notes = label_notes + self._federation.start_notes + state.notes
        sites = self._roster.sites_with_volume_labels
        if sites and not method.learns_from_cases():
            warning = (
                f"At {', '.join(sites)}, slices have the label of a whole volume or eye. {self._checkpoint.method} "
                "takes each slice on its own, so it treats the healthy-looking slices of a diseased eye as diseased or "
                "as mislabelled. concord and concord-fast learn from whole cases."
            )
            log.warning("%s", warning)
            state.note(warning)
        if self._test and self._test.cases:
            state.note("The test set has whole volumes or eyes, and each of them is scored once.")
        if self._federation.start_notes and self._roster.sites_with_held_back:
            state.note("That model may have been trained on the held-back patients, which flatters their scores.")
        return state

    def _begin_round(self, number: int) -> None:
        """Take the roll call, and greet the sites that have restarted or whose last hello failed."""
        roster = self._roster
        missed = self._checkpoint.history[-1].missing
        roster.begin_round(number, missed)
        self._federation.measures = {}
        for site in self._attendance.roll_call(roster, missed):
            roster.greetings.pop(site, None)
        ungreeted = [site for site in roster.all_sites if site not in roster.greetings]
        if ungreeted:
            self._channel.greet(ungreeted)
        if self._federation.encoder:
            self._federation.encoder.supply(self._learning_sites(), restarted=ungreeted)

    def _record(self, state: State, *, scored: bool) -> RoundRecord:
        federation = self._federation
        held_back = {}
        scored = scored and can_be_scored(state)
        if scored and self._roster.sites_with_held_back:
            held_back = held_back_tables(federation, state)
        test = self._test.score(state) if scored and self._test else None
        if self._roster.missing:
            log.warning("Left out of round %d: %s", self._roster.round, self._roster.describe_missing())
        began = self._clock
        self._clock = time.monotonic()
        return RoundRecord(
            round=self._roster.round,
            seconds=self._clock - began,
            missing=self._roster.missing,
            audit=self._channel.audit,
            measures=federation.measures,
            test=test,
            held_back=held_back,
        )

    def _save(self, record: RoundRecord, state: State, observe: Observer) -> None:
        self._checkpoint.history.append(record)
        self._checkpoint.state = state.model_dump()
        self._checkpoint.samples = dict(self._roster.samples)  # a private run learns them only after the greetings
        self._checkpoint.save(self._folder)
        self._attendance.round_saved()
        observe(self._checkpoint, state)

    def _close(self, state: State) -> RoundRecord:
        """Close the method and the sites' logs, and score the final model. It then gets its frozen encoder."""
        federation = self._federation
        self._begin_round(self._rounds + 1)
        if self._rounds:
            require_finite_outputs(federation, state)
        trained = model_hash(state.weights)
        self._close_method(state)
        final = model_hash(state.weights)
        whole = federation.encoder.whole_model(state.weights) if federation.encoder else state.weights
        stored = model_hash(whole) if federation.encoder else final
        federation.ask(close, dict.fromkeys(self._roster.all_sites, Closing(model=stored if self._rounds else None)))

        closing = self._record(state, scored=final != trained)
        if final == trained:
            closing.test = self._checkpoint.history[-1].test
            closing.held_back = self._checkpoint.history[-1].held_back
        if self._test:
            closing.test_scores = self._test.in_detail(state)
        if self._settings.tuning_share and can_be_scored(state):
            tune_threshold(federation, state)
        self._score_sites(state, closing)
        if self._roster.sites_with_held_back and can_be_scored(state):
            evaluate_own_model(federation, state, held_back=True)
        state.weights = whole
        return closing

    def _close_method(self, state: State) -> None:
        """A Mahalanobis head is fitted first, on the last round's labels, which closing the method may restore."""
        federation = self._federation
        heads = fit_heads(federation, state) if self._method.fits_mahalanobis_head(self._settings) else None
        self._method.close(state)
        if heads:
            personal = install_heads(federation, state, heads)
            federation.measures |= compare_heads(heads, personal, self._test, state)

    def _score_sites(self, state: State, closing: RoundRecord) -> None:
        """Add each site's own score. It comes last, so that a site which fails at it has still closed its log."""
        supplied = self._method.site_counts(state)
        if supplied is not None and self._roster.sites_with_held_back:
            counts = final_counts(self._federation, state)
            supplied = supplied | {site: found for site, found in counts.items() if found.held_back}
        if supplied is not None:
            closing.site_counts = supplied
            closing.left_out = True
        elif self._rounds and can_be_scored(state):
            closing.site_counts = final_counts(self._federation, state)
