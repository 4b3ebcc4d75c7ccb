"""Networks on the device, each built once and then only reloaded."""

from octfl.models.backbones import Classifier
from octfl.models.heads import head_name
from octfl.models.weights import Weights, load_weights, network_of
from octfl.training.device import Compute


class Networks:
    """A cache of one network for each role and kind of head."""

    def __init__(self, backbone: str, classes: int, compute: Compute) -> None:
        self._backbone, self._classes, self._compute = backbone, classes, compute
        self._built: dict[tuple[str, str], Classifier] = {}

    def __call__(self, weights: Weights, role: str = "trained") -> Classifier:
        """The network of that role, with `weights` loaded."""
        key = role, head_name(weights)
        if key in self._built:
            load_weights(self._built[key], weights)
        else:
            self._built[key] = self._compute.place(network_of(self._backbone, self._classes, weights))
        return self._built[key]
