"""`octfl demo`: `concord-fast` on NVFlare's simulator, over phantoms."""

import shutil
import tempfile
from dataclasses import dataclass
from itertools import chain, count
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.audit.identity import record_data_folder
from octfl.audit.views import export_labels
from octfl.common.progress import log
from octfl.data.phantoms import write_phantoms
from octfl.experiments.simulation.simulate import simulate
from octfl.experiments.split.federation import split_data
from octfl.experiments.split.truth import read_truth
from octfl.storage.files import require_new

_EXAMPLES = 6


@dataclass(frozen=True)
class Demo:
    """The run's folder and summary, and some edits as (site, file, recorded label, new label, true label)."""

    folder: Path
    summary: dict[str, Any]
    examples: list[tuple[str, str, str | None, str | None, str]]


def _first_free_name() -> Path:
    names = chain(["octfl-demo"], (f"octfl-demo-{number}" for number in count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def demo(*, out: str | PathLike[str] | None = None) -> Demo:
    """Make three sites of synthetic scans, spoil half of one site's labels, and have `concord-fast` correct them.

    Args:
        out: The run's folder, which also gets the scans, in `federation/`. By default the first free name of
            `octfl-demo`, `octfl-demo-2` and so on.
    """
    run = _first_free_name() if out is None else Path(out)
    require_new(run)
    log.info("Drawing synthetic scans for three sites, and making half of one site's labels wrong")
    with tempfile.TemporaryDirectory() as scratch:
        phantoms = Path(scratch, "phantoms")
        federation = Path(scratch, "federation")
        write_phantoms(phantoms, per_class=130, seed=0)
        split_data(phantoms, out=federation, sites=3, alpha=20, noisy_share=1 / 3, rate=0.5)
        summary = simulate(federation, out=run, method="concord-fast")
        shutil.move(federation, run)
    for site in summary["sites"]:  # so that the review page finds the scans where they now are
        record_data_folder(run / "sites" / site, run / "federation" / site)
    truth = read_truth(run / "federation")
    edits = [
        (site, row.file, row.original_label, row.label, truth[site, row.file, row.frame])
        for site in summary["sites"]
        for row in export_labels(run / "sites" / site)
        if row.source == "method"
    ]
    stride = max(1, len(edits) // _EXAMPLES)
    return Demo(run, summary, edits[::stride][:_EXAMPLES])
