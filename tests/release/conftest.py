import json
import shutil
import tarfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def fixtures(tmp_path_factory):
    """What the releases wrote, with its stored paths pointed here. 0.2.0's files are in a folder of that name.

    Tests change only copies.
    """
    folder = tmp_path_factory.mktemp("release")
    for name in ("0.1.0.tar.xz", "0.2.0.tar.xz"):
        with tarfile.open(HERE / name) as archive:
            archive.extractall(folder, filter="data")
    for path in (*folder.rglob("data.json"), *folder.rglob("site.yaml")):
        path.write_text(path.read_text().replace('"/fixtures/', json.dumps(f"{folder}/")[:-1]))
    return folder


@pytest.fixture(scope="session")
def answers(fixtures):
    """What 0.1.0 read from its files."""
    return json.loads((fixtures / "answers.json").read_text())


@pytest.fixture
def copy_of(fixtures, tmp_path, monkeypatch):
    monkeypatch.chdir(fixtures)  # the runs name their weight files relative to it
    return lambda name: shutil.copytree(fixtures / name, tmp_path / name)
