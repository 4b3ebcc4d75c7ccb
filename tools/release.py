"""The released code, for tests and benchmarks that run it beside the working tree."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMIT = "52bf350892e447bdb0dee617691bf663b90c75c5"


def in_clone() -> bool:
    """Whether this checkout has the release's commit, which a shallow clone or an archive lacks."""
    return subprocess.run(["git", "cat-file", "-e", COMMIT], cwd=ROOT, capture_output=True).returncode == 0


def unpack(folder: Path) -> Path:
    """Write the release's files into `folder`, and return it."""
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def environment(tree: Path) -> dict[str, str]:
    """The environment of a process that imports octfl from `tree`."""
    return os.environ | {"PYTHONPATH": str(tree.absolute())}
