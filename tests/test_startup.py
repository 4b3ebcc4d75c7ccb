import gc
import json
import os
import subprocess
import sys

import pytest

from benchmarks.startup import COMMANDS, lay_out
from octfl.common.startup import importing
from tests.support import ROOT

RUN_AND_LIST_LIBRARIES = """
import json, shutil, sys
from octfl.cli import main

found = {}
for command in sys.argv[1:]:
    shutil.rmtree("new", ignore_errors=True)
    try:
        main(command.split())
    except SystemExit as stop:
        found[command] = [stop.code, *sorted({"torch", "sklearn", "monai"} & sys.modules.keys())]
print(json.dumps(found))
"""


@pytest.mark.slow
def test_commands_that_need_no_neural_network_load_no_library_for_one(federation, tmp_path):
    lay_out(tmp_path, federation)
    commands = COMMANDS | {"review no-such-state": 2}  # it loads its server before it looks for the folder

    done = subprocess.run(
        [sys.executable, "-c", RUN_AND_LIST_LIBRARIES, *commands],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=True,
    )

    assert json.loads(done.stdout.splitlines()[-1]) == {command: [status] for command, status in commands.items()}
    assert done.stderr.count("'roundz'") == 3


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_found_even_when_an_import_fails(enabled):
    if not enabled:
        gc.disable()
    try:
        with pytest.raises(ImportError), importing():
            import no_such_library  # noqa: F401
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.slow
def test_the_coordinator_loads_without_monai_and_freezes_none_of_the_callers_objects():
    code = "import gc, sys; before = gc.get_freeze_count(); import octfl.flare.controller"
    code += "; from octfl import methods; list(map(methods.find_method, methods.method_names()))"
    code += "; print('monai' in sys.modules, gc.isenabled(), gc.get_freeze_count() - before)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["False", "True", "0"]
