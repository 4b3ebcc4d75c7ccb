import shutil
from pathlib import Path

import octfl


def test_a_method_written_for_a_release_is_found_by_its_entry_point_and_runs(fixtures, tmp_path, monkeypatch):
    metadata = tmp_path / "installed/released_plugin-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: released-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[octfl.methods]\nplugin = released_plugin:Plugin\n")
    shutil.copy(Path(__file__).with_name("plugin.py"), metadata.parent / "released_plugin.py")
    monkeypatch.syspath_prepend(metadata.parent)
    settings = {"backbone": "squeezenet1_1", "weights": "none", "image_size": 32, "device": "cpu", "threads": 1}

    summary = octfl.simulate(
        fixtures / "fed", out=tmp_path / "run", method="plugin", engine="local", rounds=1, shift=2, **settings
    )

    assert octfl.list_methods()["plugin"] == "Changes each site's first label."
    assert [site["edits"] for site in summary["sites"].values()] == [1, 1, 1]
    assert [name for name, site in summary["sites"].items() if site["flagged"]] == ["site-1"]
    assert "A note." in summary["notes"]
