"""The process that runs NVFlare's simulator. It ends with all its workers when its parent does."""

import os
import shutil
import sys
import threading
from pathlib import Path

from nvflare import SimulatorRunner

from octfl.flare.processes import stop_marked


def _end_with_parent(scratch: Path) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end of the pipe closes, however the parent died
    stop_marked(scratch.name, grace=0)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    folder, *sites = sys.argv[1:]
    threading.Thread(target=_end_with_parent, args=[Path(folder)], daemon=True).start()
    # With fewer threads than sites, the simulator would start a site's process anew for every task.
    runner = SimulatorRunner(
        f"{folder}/job",
        f"{folder}/workspace",
        ",".join(sites),
        threads=len(sites),
        max_clients=len(sites),
        log_config="WARNING",
    )
    sys.exit(runner.run())
