import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octfl.data.table import read_table
from octfl.errors import InputError
from octfl.files import save_csv

CLEAN = "file,label,patient\na.png,Ödem,007\nb.png,NA,7\nc.png,,7\n"
ROWS = [("a.png", "Ödem", "007"), ("b.png", "NA", "7"), ("c.png", None, "7")]


def read(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content)
    return [(row.file, row.label, row.patient) for row in read_table(tmp_path / "labels.csv")[0]]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
        ("Grading, March\n\n" + CLEAN + ",,\n\n").encode(),
        CLEAN.replace("file,label,patient", " File Name ,LABEL, Patient ID").encode(),
        CLEAN.replace(",", " , ").encode(),
    ],
)
def test_a_table_as_people_save_it_gives_the_same_rows(content, tmp_path):
    assert read(tmp_path, content) == ROWS


def test_a_workbook_gives_the_same_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Grades"], ["file", "label", "patient"], ROWS[0], ["b.png", "NA", 7], ["c.png", None, 7.0]]:
        book.active.append(row)
    book.save(content := io.BytesIO())
    assert read(tmp_path, content.getvalue()) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,CNV\n", "no header row"),
        ("file,class,diagnosis\na.png,CNV,DME\n", "'class' and 'diagnosis'"),
        ("file,label\na.png,CNV\nb.png,?\n", "row 3: '\\?' is not a class"),
        ("file,label,frame\na.png,CNV,0\n", "row 2: the frame is '0'"),
        ("file,label\na.png,CNV, wet\n", "row 2 has more cells"),
        ('file,label\na.png,"CNV\nb.png,DME\n', "row 2 has a quotation mark"),
    ],
)
def test_what_cannot_be_understood_is_named_with_its_row(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text.encode())


NAMES = st.text("aZé0,;\"'=+-@ ", max_size=6).map(lambda text: f"{text.strip()}.png")


@given(st.lists(NAMES, min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from(["utf-8", "utf-16", "cp1252"]))
def test_any_names_survive_any_separator_and_encoding(tmp_path_factory, names, separator, encoding):
    folder = tmp_path_factory.mktemp("table")
    save_csv(folder / "ours.csv", [("file", "label"), *((name, "CNV") for name in names)])
    with (folder / "ours.csv").open(encoding="utf-8", newline="") as ours:
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(csv.reader(ours))
    assert [row[0] for row in read(folder, text.getvalue().encode(encoding))] == names


@given(st.sampled_from([b"", b"file,label\n", b"PK\3\4", b"\xff\xfe"]), st.binary(max_size=40))
def test_arbitrary_bytes_give_rows_or_a_message(tmp_path_factory, start, rest):
    try:
        outcome = read(tmp_path_factory.mktemp("table"), start + rest)
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or "labels.csv" in outcome
