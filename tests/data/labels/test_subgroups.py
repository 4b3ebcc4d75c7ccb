from octfl.data.inventory.folder import take_inventory
from octfl.data.options import Reading
from octfl.data.subgroups import common_values, value_of
from tests.data.makers import save
from tests.support import save_pictures


def values(inventory, column):
    return [value_of(scan, column) or None for scan in inventory.scans]


def test_a_scan_gets_only_the_columns_that_the_site_allows(eyes, cache):
    rows = "patient,label,Age (years),Region,Sex\n101,CNV,67.5,north,F\n102,DME,93,n/a,M\n"
    save(eyes / "labels.csv", rows)

    found = take_inventory(eyes, cache, reading=Reading(subgroups=["age (years)", "region", "eye", "camera"]))

    assert values(found, "Age (years)") == ["60-69", "60-69", "90 or more", "90 or more"]
    assert values(found, "region") == ["north", "north", None, None]
    assert values(found, "eye") == ["L", "R", "L", "R"]
    assert values(found, "sex") == [None] * 4
    assert [text[:31] for text in found.problems if "subgroups" in text] == ["No scan has a value for camera,"]


def test_class_folders_take_their_subgroups_from_a_table_without_labels(tmp_path, cache):
    save_pictures(tmp_path, "CNV/a.png", "CNV/b.png", "DME/c.png")
    save(tmp_path / "labels.csv", "file,sex\nCNV/a.png,Female\nCNV/b.png,M\nDME/c.png,f\n")

    found = take_inventory(tmp_path, cache, reading=Reading(subgroups=["sex"]))

    assert found.class_counts() == {"CNV": 2, "DME": 1}
    assert common_values(found.scans, "sex", least=2) == ["Female"]
