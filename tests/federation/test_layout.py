import pytest

import octfl
from octfl.federation.layout import site_folders


@pytest.mark.parametrize(("name", "target"), [("site-2", "../not-mounted"), ("test", "gone"), ("site-2", "site-2")])
def test_a_site_or_test_set_behind_a_broken_link_stops_the_run(name, target, tmp_path):
    (tmp_path / "site-1").mkdir()
    (tmp_path / name).symlink_to(target)
    with pytest.raises(octfl.InputError, match=f"{name} is a link to {target}"):
        site_folders(tmp_path)
