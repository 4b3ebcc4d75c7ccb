"""One end of a federation, for a process that runs the released code. Messages pass through its standard streams.

released_end.py sites FED RUN
released_end.py coordinator FED RUN METHOD SETTINGS_JSON
"""

import json
import os
import sys
from multiprocessing.connection import Connection
from pathlib import Path

# The release's modules, which lie elsewhere in the working tree.
# isort: off
from octfl.federation.checkpoint import Checkpoint
from octfl.federation.layout import sharing_one_machine, site_folders
from octfl.federation.places import CoordinatorConfig
from octfl.federation.runtime import SiteRuntime
from octfl.methods import find_method
from octfl.methods.configuration import configure
from octfl.reporting.conduct import conduct

role, federation, run = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
incoming, outgoing = Connection(os.dup(0), writable=False), Connection(os.dup(1), readable=False)


class PipeLink:
    def sites(self):
        return list(site_folders(federation))

    def ask(self, site, message):
        outgoing.send_bytes(site.encode())
        outgoing.send_bytes(message)
        return incoming.recv_bytes()

    def exchange(self, messages, deadline):
        return {site: self.ask(site, message) for site, message in messages.items()}


if role == "coordinator":
    method, settings = configure(sys.argv[4], None, json.loads(sys.argv[5]))
    Checkpoint.begin(run, run.name, method, settings)
    conduct(run, method, settings, PipeLink(), CoordinatorConfig(runs=run.parent), "local")
    outgoing.send_bytes(b"")
else:
    configs = sharing_one_machine(site_folders(federation), run / "sites", run / "cache", 1)
    runtimes = {name: SiteRuntime(name, config, find_method) for name, config in configs.items()}
    while site := incoming.recv_bytes().decode():
        outgoing.send_bytes(runtimes[site].handle(incoming.recv_bytes()))
