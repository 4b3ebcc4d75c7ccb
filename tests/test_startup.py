import gc
import subprocess
import sys

import pytest

from octfl.startup import importing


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


def test_the_coordinator_loads_without_monai_and_freezes_none_of_the_callers_objects():
    code = "import gc, sys; before = gc.get_freeze_count(); import octfl.flare.controller, octfl; octfl.list_methods()"
    code += "; print('monai' in sys.modules, gc.isenabled(), gc.get_freeze_count() - before)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["False", "True", "0"]
