import numpy as np
import pytest

from octfl.common.errors import InputError
from octfl.data.cases import case_numbers, healthy_class, in_slice_order, members, patient_groups
from octfl.data.records import Scan


def scans(*files, label="AMD", **fields):
    return [Scan(file, 1, file, label=label, **fields) for file in files]


def numbers(*parts):
    return case_numbers([scan for part in parts for scan in part]).tolist()


def test_a_volume_with_one_label_is_a_case_and_a_slice_with_its_own_label_or_none_is_not_in_it():
    whole = scans("a", "b", volume="v", inherited="volume")
    assert numbers(whole, scans("c", volume="v"), scans("d", "e", volume="w", label=None)) == [0, 0, 1, 2, 3]


def test_single_pictures_of_one_patient_stand_alone():
    assert numbers(scans("AMD/a", "AMD/b", patient="P", eye="R")) == [0, 1]


def test_an_eyes_label_makes_a_case_of_each_visit_and_without_dates_of_each_volume():
    eye = {"patient": "P", "eye": "R", "inherited": "eye"}
    dated = [scans(name, volume=name, visit=visit, **eye) for name, visit in zip("abc", "112", strict=True)]
    assert numbers(*dated) == [0, 0, 1]
    assert numbers(scans("a", "b", volume="v", **eye), scans("c", volume="w", **eye)) == [0, 0, 1]


def test_a_patients_label_makes_a_case_of_each_eye():
    both = [scans(f"{eye}1", f"{eye}2", patient="P", eye=eye, inherited="patient") for eye in "RL"]
    assert numbers(*both) == [0, 0, 1, 1]


def test_a_folder_that_a_table_labels_is_a_case_unless_it_holds_a_class():
    assert numbers(eye := scans("eye/a", "eye/b", inherited="folder")) == [0, 0]
    assert patient_groups(eye).tolist() == [0, 0]
    assert numbers(scans("amd/a", "amd/b", inherited="folder")) == [0, 1]
    assert numbers(*(scans(f"sick/{p}1", f"sick/{p}2", patient=p, inherited="folder") for p in "PQ")) == [0, 1, 2, 3]
    assert max(numbers(scans(*(f"sick/{i}" for i in range(300)), inherited="folder"))) == 299
    both = (scans(*(f"P/{eye}{i}" for i in range(200)), eye=eye, inherited="folder") for eye in "RL")
    assert max(numbers(*both)) == 1


def test_members_are_listed_in_order_across_the_eye():
    assert [rows.tolist() for rows in members(np.array([0, 1, 0, 2, 2]))] == [[0, 2], [3, 4]]
    slices = [Scan("v", frame, "", volume="v", position=place) for frame, place in enumerate([5, 1, 3], 1)]
    assert in_slice_order(slices, np.arange(3)) == [1, 2, 0]


def test_the_healthy_class_is_the_one_named_or_else_known_by_its_name():
    assert [healthy_class(names) for names in (["AMD", "no"], ["Control", "DME"], ["dry", "wet"])] == [1, 0, None]
    assert healthy_class(["Gesund", "NORMAL"], "gesund") == 0
    with pytest.raises(InputError, match=r"'healthy_class' is 'NORML'.*Did you mean 'NORMAL'"):
        healthy_class(["AMD", "NORMAL"], "NORML")
