"""Carrying what people logged at a simulation's sites into a new run, and what a resumed run cannot take in."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from octfl.audit.entries import DECISIONS, PATIENT_WITHDRAWN
from octfl.audit.held_back import Fingerprints, Sides, run_sides, trained_on, write_sides
from octfl.audit.identity import has_key
from octfl.audit.log import LOG_NAME, read_log
from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import counted, some
from octfl.data.grouping import distinct
from octfl.data.records import Scan
from octfl.federation.client.inventory import site_inventory
from octfl.federation.config import SiteConfig
from octfl.models.saved import model_folder, read_record, runs_behind

_NOT_COPIED = shutil.ignore_patterns("cache", "*.lock", "lock", "round-*.safetensors", "review-address.json")
_LABEL_ACTIONS = {*DECISIONS, "undo", "restore", "revert"}


def copy_site_states(earlier: Path, run: Path, sites: Collection[str]) -> None:
    """Copy the state of each of `sites` from the `earlier` run, which is only read."""
    states = {state.name: state for state in earlier.glob("sites/*/") if has_key(state)}
    if not states:
        raise InputError(f"{earlier} holds no site's state. Give --sites-from the folder of an earlier simulation.")
    unmatched = sorted(states.keys() - sites)
    new = sorted(sites - states.keys())
    if unmatched and new:  # a renamed site would silently lose its withdrawals
        raise InputError(
            f"{earlier} has the state of {some(unmatched)}, where the federation has {some(new)}. Give the sites' "
            "folders the names that they had in that run."
        )
    if new:
        log.info("%s has no state for %s, which starts with an empty log.", earlier, some(new))
    for name in states.keys() & sites:
        shutil.copytree(states[name], run / "sites" / name, ignore=_NOT_COPIED)


def _seen_elsewhere(states: Mapping[str, Path], run_id: str, site: str, scans: list[Scan]) -> Iterator[str]:
    """Say which of the other sites' `states` trained on pictures that this site holds."""
    pictures = [Scan(scan.file, scan.frame, scan.pixel_hash) for scan in scans]
    for other, state in states.items():
        seen = trained_on(state, pictures, run_id) if other != site else None
        if seen is not None and seen.any():
            yield f"{site} holds {counted(seen.sum(), 'scan')} that the model saw at {other}, which flatters it."


def _take_up(earlier: Path, state: Path, runs: list[str], scans: list[Scan]) -> None:
    """Copy a state or, if another has been copied, only its records of whom the `runs` trained on."""
    if not state.exists():
        shutil.copytree(earlier, state, ignore=_NOT_COPIED)
    for run_id in runs:
        seen = trained_on(earlier, scans, run_id) if run_sides(state, run_id) is None else None
        if seen is not None:
            write_sides(state, run_id, Sides(training=Fingerprints(state, scans).of(seen)))


def take_up_training_states(models: Sequence[Path], run: Path, sites: Mapping[str, SiteConfig]) -> list[str]:
    """Give an evaluation's sites their states from the simulations that made the `models`, and return any warnings.

    The states tell which patients a model has seen. People's decisions are those in the first that a site has.
    """
    warnings: list[str] = []
    scans = {name: site_inventory(config, None).scans for name, config in sites.items()}
    for model in models:
        folder = model_folder(model)
        runs = runs_behind(read_record(folder))
        states = {state.name: state for state in sorted(folder.resolve().parent.glob("sites/*/")) if has_key(state)}
        for name in sites:
            warnings += _seen_elsewhere(states, runs[0], name, scans[name])
            if name in states:
                _take_up(states[name], run / "sites" / name, runs, scans[name])
    return distinct(warnings)


def _logged_since_opening(state: Path, run_id: str) -> tuple[int, int]:
    """Count the scans whose label people have decided on, and the withdrawals, since the run first opened."""
    opened = False
    decided = set()
    withdrawn = set()
    for entry in read_log(state):
        if not opened:
            opened = entry["action"] == "open" and entry["run"] == run_id
        elif entry["action"] in _LABEL_ACTIONS:
            decided.add(entry["scan"])
        elif entry["action"] == PATIENT_WITHDRAWN and entry["detail"]["scans"]:
            withdrawn.add(entry["detail"]["patient"])
    return len(decided), len(withdrawn)


def not_taken_in(run: Path, run_id: str) -> Iterator[str]:
    """Say which decisions and withdrawals come too late for the work that a resumed run has done."""
    remedy = "A new run with --sites-from takes that in from the start."
    for path in sorted(run.glob(f"sites/*/{LOG_NAME}")):
        site = path.parent.name
        decided, withdrawn = _logged_since_opening(path.parent, run_id)
        if decided:
            yield (
                f"At {site}, people decided on {counted(decided, 'label')} after this run began. A resume repeats "
                f"neither the label check nor finished rounds, so only later rounds can use the decisions. {remedy}"
            )
        if withdrawn:
            yield (
                f"At {site}, {counted(withdrawn, 'patient')} withdrew after this run began. A resumed model does not "
                f"forget their scans, and the site takes no further part. {remedy}"
            )
