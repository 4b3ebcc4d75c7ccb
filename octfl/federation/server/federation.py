"""The federation as a method sees it: the sites, and what the coordinator has of its own."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from octfl.common.progress import log
from octfl.common.seeds import draw_seed, stream
from octfl.federation.config import CoordinatorConfig
from octfl.federation.protocol.statistics import Census
from octfl.federation.server.aggregation import Aggregator, PlainAggregator, Sum
from octfl.federation.server.channel import Channel
from octfl.federation.server.masking import MaskedAggregator
from octfl.federation.server.public_images import public_images
from octfl.federation.settings import TrainingSettings
from octfl.federation.step import ReplyT, RequestT, Step
from octfl.models.continuing import Start, continued, earlier_model
from octfl.models.saved import read_record, runs_behind
from octfl.models.weights import Weights, initial_weights
from octfl.training.device import Compute, Images, OnDevice, choose_compute
from octfl.training.networks import Networks

if TYPE_CHECKING:
    from octfl.federation.server.frozen_encoder import SharedEncoder


class Federation:
    """A method's only way to the sites.

    Attributes:
        roster: Which sites there are, what they hold, and which are missing in this round.
        measures: The method's own metrics for this round.
        start_notes: What the report says of the model that training went on from.
        earlier_runs: The runs that made that model.
        encoder: The frozen encoder that the sites' inputs have passed through, if the backbone is one.
    """

    def __init__(self, channel: Channel, config: CoordinatorConfig, folder: Path) -> None:
        """`folder` is the run's."""
        self._channel = channel
        self._plain = PlainAggregator(channel)
        self._masked = MaskedAggregator(channel, folder)
        self._config = config
        self.roster = channel.roster
        self.settings = channel.settings
        self.measures: dict[str, Any] = {}
        self.start_notes: list[str] = []
        self.earlier_runs: list[str] = []
        self.encoder: SharedEncoder | None = None

    @property
    def sites(self) -> list[str]:
        """The run's sites that have labels, by name."""
        return self.roster.sites_with_labels

    @property
    def classes(self) -> list[str]:
        """The run's classes."""
        return self.settings.classes or []

    @property
    def round(self) -> int:
        """The current round, counted from 1. The work before training is round 0."""
        return self.roster.round

    @property
    def masked(self) -> bool:
        """Whether all of the run's sums are taken by secure aggregation. That of a `MaskedStep` always is."""
        return self.settings.secure_aggregation is True

    def ask(self, step: Step[RequestT, ReplyT], requests: Mapping[str, RequestT]) -> dict[str, ReplyT]:
        """Have each named site run `step` with its request. Returns the valid replies, in order of name.

        A site that fails, is late, or sends a malformed or non-finite reply is left out of the rest of the round.

        Raises:
            RunError: Fewer sites than `min_sites` are left.
        """
        replies = self._channel.replies(step, requests)
        self._channel.require_quorum()
        return replies

    def ask_all(self, step: Step[RequestT, ReplyT], request: RequestT) -> dict[str, ReplyT]:
        """`ask` every site, with one request."""
        return self.ask(step, dict.fromkeys(self.sites, request))

    def ask_optional(self, step: Step[RequestT, ReplyT], requests: Mapping[str, RequestT]) -> dict[str, ReplyT]:
        """`ask` for something that the run can do without. A site that fails at it does not become missing."""
        missing_before = set(self.roster.missing)
        replies = self._channel.replies(step, requests)
        for site in sorted(self.roster.missing.keys() - missing_before):
            log.warning("The run does without the step %s at %s: %s.", step.name, site, self.roster.missing.pop(site))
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
        """Have `sites`, by default all, run a `SummedStep`, and add up their replies.

        Under masks, a round's later sums are all over the sites that answered its first, whatever `sites` says. Steps
        that also work without labels have a list of their own.

        Args:
            items: The length of each list in the reply.
            census: Under masks, it makes `min_class_count` apply to the total rather than to each site.

        Raises:
            SumLost: One of the listed sites is lost.
            RunError: Too few sites are left.
        """
        aggregator: Aggregator = self._masked if step.is_masked(self.settings) else self._plain
        return aggregator.sum(step, request, self.sites if sites is None else sites, items, census)

    def rng(self, purpose: str) -> np.random.Generator:
        """The coordinator's random stream for one purpose in this round."""
        return stream(self.settings.seed, "", self.round, purpose)

    @cached_property
    def compute(self) -> Compute:
        """The coordinator's own device."""
        return choose_compute(self._config.device)

    @cached_property
    def model(self) -> Networks:
        """A function from weights to the network that holds them, on the coordinator's device."""
        return Networks(self.settings.network, len(self.classes), self.compute)

    def weights_source(self, name: str) -> str | Path:
        """The file that a job's name for some weights stands for, or the name itself if it is built in."""
        return self._config.source("weights", name)

    def starting_model(self, *, keep_head: bool = True) -> Start:
        """Load what the setting `weights` stands for. A method that brings its own head turns `keep_head` off."""
        settings = self.settings
        assert isinstance(settings, TrainingSettings), "Only a method with training settings has starting weights."
        source = self.weights_source(settings.weights)
        seed = draw_seed(stream(settings.seed, "weights"))
        folder = earlier_model(source)
        if folder:
            start = continued(folder, settings.backbone, self.classes, settings.preparation, seed, keep_head=keep_head)
        else:
            remedy = "Set 'weights' to a local file, or to 'none' to start from random weights."
            classes = len(self.classes)
            start = Start(
                initial_weights(settings.backbone, classes, source, seed, remedy=remedy, size=settings.image_size)
            )
        self.start_notes = list(start.notes)
        self.earlier_runs = runs_behind(read_record(folder)) if folder else []
        return start

    def initial_weights(self) -> Weights:
        """The weights that training starts from. They are the same for every method."""
        return self.starting_model().weights

    def public_images(self, name: str, most: int) -> Images:
        """Scans that belong to no site, as the network takes them, by the name that a job uses for them."""
        pixels = public_images(self._config, name, self.settings, most)
        return self.encoder.features(pixels) if self.encoder else OnDevice(self.compute.tensor(pixels))
