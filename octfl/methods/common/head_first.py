"""The base of the methods that fit their head in closed form before they train."""

from typing import Any, ClassVar, TypeVar

from octfl.common.progress import log
from octfl.federation.method import Method, State, StateT
from octfl.federation.privacy.masks import FEWEST_SITES
from octfl.federation.server.federation import Federation
from octfl.federation.step import Step
from octfl.methods.common import closed_form_head
from octfl.methods.common.settings import HeadFirstSettings
from octfl.methods.ridge import client as ridge_client
from octfl.models.heads import with_head

SettingsT = TypeVar("SettingsT", bound=HeadFirstSettings)


def fit_first_head(federation: Federation, state: State) -> None:
    """Replace the random head in `state` by one fitted to the labels in force, or note why it stays."""
    if federation.masked and len(federation.sites) < FEWEST_SITES:
        state.note("Training began with a random head, since too few sites have labels for a masked sum.")
        return
    log.info("Fitting the head to the features of %s", federation.settings.network)
    head = closed_form_head.fit_head(federation, state.weights)
    if head:
        state.weights = with_head(state.weights, head)
    else:
        state.note(
            "Training began with a random head, since the sites reported fewer than two classes to fit one to. "
            "A class needs 'min_class_count' patients at a site that sends 'head_statistics'."
        )


class HeadFirst(Method[SettingsT, StateT]):
    """A method that starts from a fitted head, whose gradients do not upset the pretrained features."""

    steps: ClassVar[tuple[Step[Any, Any], ...]] = (*closed_form_head.STEPS, *ridge_client.STEPS)

    def first_state(self) -> StateT:
        """The state before training, without its weights."""
        return self.state_type()

    def start(self) -> StateT:
        model = self.federation.starting_model()
        state = self.first_state()
        state.weights = model.weights
        if self.settings.closed_form_head and not model.kept_head:
            fit_first_head(self.federation, state)
        return state
