"""What `octfl data fetch` is given. These tests send no request."""

import openpyxl
import pytest

import octfl
from octfl.data.pacs.access import base_url, open_session
from octfl.data.pacs.selection import read_days, read_patients
from tests.data.makers import save

NO_CREDENTIALS = {"ca": None, "user": None, "token_file": None, "password_file": None}


@pytest.mark.parametrize(
    "content",
    [
        "007\nA 2\n",
        '\ufeff 007 \r\n\r\n"A 2"\r\n007',
        "007\nA 2\n".encode("utf-16"),
        "007;\nA 2;\n",
        "Patient ID\n007\nA 2\n",
        "Cohort of 2024\n\neye;MRN;label\nOD;007;CNV\nOS;007;DME\nOD;A 2;DME\n;;\n",
    ],
)
def test_a_list_of_patients_is_read_however_it_was_saved(tmp_path, content):
    assert read_patients(save(tmp_path / "patients.txt", content)) == ["007", "A 2"]


def test_a_workbook_lists_patients_too(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([101.0])
    book.active.append(["A2"])
    book.save(tmp_path / "patients.xlsx")
    assert read_patients(tmp_path / "patients.xlsx") == ["101", "A2"]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no patient"), ("patient\n", "no patient"), ("A1\nB*\n", "row 2 is no patient"), ("1,2\n", "several cells")],
)
def test_a_list_that_could_fetch_others_is_refused(tmp_path, content, message):
    with pytest.raises(octfl.InputError, match=message):
        read_patients(save(tmp_path / "patients.txt", content))


def test_only_a_date_with_its_year_first_is_read():
    assert str(read_days("20240331", None).since) == "2024-03-31"
    with pytest.raises(octfl.InputError, match="--since 01/02/2024 is not a date"):
        read_days("01/02/2024", None)
    with pytest.raises(octfl.InputError, match="Swap"):
        read_days("2024-02-01", "2024-01-31")


@pytest.mark.parametrize(
    "url", ["https://oct:secret@pacs.invalid", "https://pacs.invalid/?token=secret", "secret/web", "http://a:secret"]
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(octfl.InputError) as refusal:
        base_url(url)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "variables", "message"),
    [
        ("http://pacs.invalid", {"TOKEN": "secret"}, "no TLS"),
        ("https://pacs.invalid", {"TOKEN": "secret\nsecond line"}, "line break"),
        ("https://pacs.invalid", {"PASSWORD": "secret"}, "go together"),
        ("https://pacs.invalid", {"PASSWORD": "secret", "TOKEN": "secret"}, "Both"),
    ],
)
def test_unsafe_or_incomplete_credentials_are_refused(monkeypatch, url, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"OCTFL_PACS_{name}", value)
    with pytest.raises(octfl.InputError, match=message) as refusal:
        open_session(url, **NO_CREDENTIALS)
    assert "secret" not in str(refusal.value)


def test_a_folder_of_other_files_is_not_taken_over(tmp_path):
    save(tmp_path / "notes.txt", "mine")
    with pytest.raises(octfl.InputError, match="already exists"):
        octfl.fetch_data("no address", out=tmp_path)
