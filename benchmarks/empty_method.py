"""A method that does nothing, so that a round costs only the exchange and the checkpoints."""

from octfl.federation.client.site import Site
from octfl.federation.method import Method, State
from octfl.federation.protocol.records import Empty
from octfl.federation.settings import Settings
from octfl.federation.step import Step


@Step
def nothing(site: Site[Settings], request: Empty) -> Empty:
    """Answer at once."""
    return Empty()


class Idle(Method[Settings, State]):
    """Asks every site for nothing."""

    settings_type = Settings
    state_type = State
    steps = (nothing,)

    def start(self) -> State:
        return State()

    def round(self, state: State, t: int) -> None:
        self.federation.ask_all(nothing, Empty())
