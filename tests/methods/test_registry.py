import pytest

from octfl.methods import find_method, find_settings, method_names


@pytest.mark.parametrize("name", method_names())
def test_a_method_runs_with_the_settings_class_that_its_settings_were_checked_by(name):
    assert find_method(name).settings_type is find_settings(name)
