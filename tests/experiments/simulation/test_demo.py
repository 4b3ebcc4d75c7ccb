import os
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


@pytest.mark.nvflare
def test_the_demo_works_from_a_wheel_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    assert (tmp_path / "installed/octfl/shipped/jobs/oct-fedsir/meta.json").exists()
    assert (tmp_path / "installed/octfl/shipped/site_templates/site.yaml").exists()
    code = "import octfl; assert 'installed' in octfl.__file__; truth = octfl.demo().summary['truth']; "
    code += "print(truth['recovery'], truth['precision'])"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, check=True
    )
    assert min(map(float, result.stdout.split())) > 0.9
