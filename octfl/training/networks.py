"""Networks on the device, each built once and then only reloaded."""

from octfl.models.backbones import Classifier
from octfl.models.heads import Head, LinearHead
from octfl.models.weights import Weights, load_weights, network_of
from octfl.training.device import Compute


class Networks:
    """A cache of one network for each role and kind of head, all with the encoder `backbone`."""

    def __init__(self, backbone: str, classes: int, compute: Compute) -> None:
        self._backbone = backbone
        self._classes = classes
        self._compute = compute
        self._built: dict[tuple[str, type[Head]], Classifier] = {}

    def __call__(self, weights: Weights, role: str = "trained", *, head: type[Head] = LinearHead) -> Classifier:
        """The network of that role and kind of head, with `weights` loaded."""
        key = role, head
        if key in self._built:
            load_weights(self._built[key], weights)
        else:
            self._built[key] = self._compute.place(network_of(self._backbone, self._classes, weights, head))
        return self._built[key]
