"""`octfl check`: the label check for one hospital alone, with no federation."""

import json
import re
import shutil
from os import PathLike
from pathlib import Path
from typing import Any

from octfl.audit.identity import recorded_source
from octfl.audit.ledger import replay
from octfl.audit.log import LOG_NAME, read_log
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted
from octfl.data.cache.store import user_cache
from octfl.data.inventory.folder import warn_of_problems
from octfl.data.options import READING_FILE, Reading, given_reading
from octfl.data.records import Inventory
from octfl.federation.client.inventory import listing_classes, site_inventory
from octfl.federation.client.joining import lack_of_labels
from octfl.federation.client.runtime import SiteRuntime
from octfl.federation.config import CoordinatorConfig, SiteConfig
from octfl.federation.server.checkpoint import CHECKPOINT, Checkpoint
from octfl.federation.settings import RunSettings
from octfl.methods import find_method
from octfl.methods.configuration import configure
from octfl.reporting.stored import PROGRESS, RUN_LOCK, SUMMARY
from octfl.runs.local import LocalLink
from octfl.runs.runner import finish_run, new_run_id
from octfl.storage.files import alone_in, require_new, require_outside
from octfl.training.device import choose_compute

_METHOD = "label-check"
_ANOTHER_FOLDER = "Choose another --out"


def _site_name(data: Path) -> str:
    """Name the site after its data folder, in a form that a shell needs no quotes for."""
    return re.sub(r"\W+", "-", data.resolve().name).strip("-")[:63] or "site"


def _state_folder(run: Path, data: Path) -> Path:
    """Find the state of an earlier check of `data` in `run`, or name a new one. Any other content is refused."""
    states = list(run.glob("sites/*/"))
    if not (run / CHECKPOINT).exists() or Checkpoint.load(run).method != _METHOD or len(states) > 1:
        require_new(run, _ANOTHER_FOLDER, besides=(RUN_LOCK, f".{CHECKPOINT}."))
    if not states:
        return run / "sites" / _site_name(data)
    checked, _ = recorded_source(states[0])
    if checked and checked.exists() and not (data.exists() and checked.samefile(data)):
        raise InputError(f"{run} holds the check of {checked}, with its audit log. {_ANOTHER_FOLDER}.")
    return states[0]


def _reading(run: Path, given: Reading) -> Reading:
    """Choose the reading options. A repeated check that is given none takes those that the last one was given."""
    if given == Reading() and (run / READING_FILE).exists():
        return Reading.read(run / READING_FILE)
    return Reading.model_validate(dict(given))  # which makes its paths absolute


def _require_same_crop(state: Path, inventory: Inventory) -> None:
    """Refuse a new crop once people have decided. It changes every scan's pixels, so all decisions would lapse."""
    _, crop = recorded_source(state)
    if inventory.crop == crop or not (state / LOG_NAME).exists():
        return
    decisions = replay(read_log(state), None).decisions
    if decisions:
        raise InputError(
            f"The crop differs from that of the check in {state}, so {counted(len(decisions), 'decision')} there "
            f"would lapse. {_ANOTHER_FOLDER}, or restore the crop."
        )


def _read_site(data: Path, state: Path, reading: Reading, settings: RunSettings) -> SiteConfig:
    """Configure the site, and read its scans here, where an error may show a file's name."""
    site = SiteConfig(data=data.absolute(), state=state, label_edits="review", cache=user_cache(), **dict(reading))
    inventory = site_inventory(site, settings.preparation)
    warn_of_problems(inventory)
    _require_same_crop(state, inventory)
    shortage = lack_of_labels(site, inventory, settings.mapping)
    if shortage:
        raise InputError(shortage)
    if len(inventory.class_counts()) < 2:
        raise InputError(f"{data} has labels of only one class, and the check compares classes. Add the others.")
    return listing_classes(site, inventory)


def check_labels(
    data: str | PathLike[str],
    *,
    out: str | PathLike[str],
    labels: str | PathLike[str] | None = None,
    reading: str | PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Rank one hospital's labels by doubt, and return the run's summary. No label changes until a person decides.

    `OUT/sites/NAME` is the state folder that `list_suspects` and `serve_review` take. NAME is the summary's one site.

    Args:
        data: The data folder, which is only read.
        out: A new folder, or that of an earlier or interrupted check of the same data. The check then begins again
            from the cached features. It keeps the log, with its decisions and withdrawals, and replaces the report.
        labels: The label table, if it is not `labels.csv` in the folder.
        reading: A YAML file of reading options, or a `site.yaml`. A repeated check that is given neither this nor
            `labels` takes the earlier ones.
        **settings: Settings of the method `label-check`, such as `device="cpu"`.
    """
    source = Path(data)
    run = Path(out).absolute()
    _, chosen = configure(_METHOD, None, settings)
    choose_compute(chosen.device)
    require_outside(run, source)
    if run.is_file():
        require_new(run)
    with alone_in(run, RUN_LOCK, f"Another run is using {out}. Wait for it to end, or choose another --out."):
        state = _state_folder(run, source)
        options = _reading(run, given_reading(reading, labels))
        site = _read_site(source, state, options, chosen)
        if state.exists():
            log.info("Checking again, with the decisions and withdrawals in %s", state)
        (run / PROGRESS).unlink(missing_ok=True)
        shutil.rmtree(run / "tensorboard", ignore_errors=True)
        Checkpoint.begin(run, new_run_id(), _METHOD, chosen)
        options.write(run / READING_FILE)
        coordinator = CoordinatorConfig(runs=run.parent, device=chosen.device, cache=user_cache())
        with LocalLink({state.name: SiteRuntime(state.name, site, find_method)}, workers=1) as link:
            finish_run(run, _METHOD, chosen, link, coordinator, "local")
    return json.loads((run / SUMMARY).read_bytes())
