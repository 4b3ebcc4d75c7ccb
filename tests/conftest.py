import gc
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import octfl
from octfl.cli import main
from octfl.data.cache.store import Cache
from octfl.data.phantoms import write_phantoms

gc.set_threshold(50_000)  # by default the collector spends seconds searching the large libraries' objects
settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """A temporary folder that is the same for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


def write_once(folder, write):
    """`folder`, after whichever worker comes first has called `write` on it."""
    with FileLock(folder.with_suffix(".lock")):
        if not (done := folder.with_suffix(".done")).exists():
            write(folder)
            done.touch()
    return folder


@pytest.fixture(scope="session", autouse=True)
def shared_cache(shared_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTFL_CACHE", str(shared_folder / "cache"))
        yield


@pytest.fixture(scope="module")
def unsynced():
    """Files are not synced to disk. That only matters in a power cut, and takes a quarter of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="module")
def tiny_network(unsynced):
    """Runs with the settings `TINY` train a tiny network. Not for modules whose runs reach another process."""
    from tests.tiny_network import as_resnet18  # it loads PyTorch, which many tests do without

    with as_resnet18():
        yield


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium. Run 'make test', or install the package 'chromium'."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def cache(tmp_path_factory):
    return Cache(tmp_path_factory.mktemp("own-cache"))


@pytest.fixture(scope="session")
def phantoms(shared_folder):
    return write_once(shared_folder / "phantoms", lambda folder: write_phantoms(folder, per_class=48, seed=0))


@pytest.fixture(scope="session")
def federation(phantoms, shared_folder):
    """Three sites of about 50 phantoms, of which one has half of its labels wrong. The path is awkward on purpose."""
    options = {"sites": 3, "alpha": 100, "noisy_share": 1 / 3, "rate": 0.5}
    return write_once(shared_folder / "fédération à trois", lambda out: octfl.split_data(phantoms, out=out, **options))


@pytest.fixture(scope="session")
def fast_run(federation, shared_folder):
    """The folder of a run of `concord-fast` on that federation."""
    return write_once(
        shared_folder / "fast-run",
        lambda out: octfl.simulate(federation, out=out, method="concord-fast", engine="local"),
    )


def real_scans(name):
    folder = Path(os.environ.get("OCTFL_SCANS", ""), name)
    if "OCTFL_SCANS" not in os.environ or not folder.is_dir():
        pytest.skip(f"needs real scans: set OCTFL_SCANS to a folder that holds {name}/")
    return folder


@pytest.fixture(scope="session")
def kermany():
    return real_scans("kermany")


@pytest.fixture(scope="session")
def octdl():
    return real_scans("octdl")


@dataclass
class Result:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. An exception that would have been a traceback fails the test."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Result(stopped.value.code or 0, *capsys.readouterr())

    return run
