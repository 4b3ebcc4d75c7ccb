"""The baseline script as a site of NVFlare's Client API.

Two things are kinder than in NVFlare's examples. Sites share out the cores, where each would take them all. And each
scores its own part of the test set, where each would score the whole, so a round costs one pass over it, as in octfl.
"""

import nvflare.client as flare
import torch

from benchmarks.baseline.script import accuracy, loader, new_network, parser, site_names, train


def main() -> None:
    """Answer each round's model with this site's."""
    arguments = parser(__doc__).parse_args()
    flare.init()
    site = flare.get_site_name()
    sites = site_names(arguments.federation)
    torch.manual_seed(sites.index(site))
    torch.set_num_threads(max(1, torch.get_num_threads() // len(sites)))
    own = loader(arguments, site)
    test = loader(arguments, "test", slice(sites.index(site), None, len(sites)))
    model = new_network(arguments)
    while flare.is_running():
        received = flare.receive()
        model.load_state_dict(received.params)
        metrics = {"accuracy": accuracy(model, test)} if received.current_round else {}
        scans = train(model, own)
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        flare.send(flare.FLModel(params=weights, metrics=metrics, meta={"NUM_STEPS_CURRENT_ROUND": scans}))


if __name__ == "__main__":
    main()
