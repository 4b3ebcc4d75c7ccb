import os
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

import octfl
from octfl.cli import main
from octfl.data.cache.store import Cache
from octfl.data.phantoms import write_phantoms

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTFL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cache(tmp_path_factory):
    return Cache(tmp_path_factory.mktemp("own-cache"))


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phantoms")
    write_phantoms(folder, per_class=48, seed=0)
    return folder


@pytest.fixture(scope="session")
def federation(phantoms, tmp_path_factory):
    """Three sites of about 50 phantoms, of which one has half of its labels wrong. The path is awkward on purpose."""
    folder = tmp_path_factory.mktemp("fed") / "fédération à trois"
    octfl.split_data(phantoms, out=folder, sites=3, alpha=100, noisy_share=1 / 3, rate=0.5)
    return folder


@pytest.fixture(scope="session")
def kermany():
    folder = Path(os.environ.get("OCTFL_KERMANY", Path(__file__).parents[2] / "shared/data/kermany"))
    if not folder.is_dir():
        pytest.skip("needs real scans: set OCTFL_KERMANY to class folders of Kermany's")
    return folder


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
