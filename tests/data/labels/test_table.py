import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octfl.common.errors import InputError
from octfl.data.labels import sheets, table
from octfl.data.labels.table import read_table
from octfl.data.options import Reading
from octfl.storage.files import save_csv

CLEAN = "file,label,patient\na.png,Ödem,007\nb.png,NA,7\nc.png,,7\n"
ROWS = [("a.png", "Ödem", "007"), ("b.png", "NA", "7"), ("c.png", None, "7")]


def read(tmp_path, content, **options):
    (tmp_path / "labels.csv").write_bytes(content)
    return [(row.file, row.label, row.patient) for row in read_table(tmp_path / "labels.csv", Reading(**options))[0]]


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


def test_padding_from_a_database_makes_no_new_class(tmp_path):
    assert read(tmp_path, b"file,label\na.png,CNV\0\0\nb.png,CNV\n")[0][1] == "CNV"


def workbook(*rows, change=lambda book: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_workbook_gives_the_same_rows_and_says_how_it_was_read(tmp_path):
    content = workbook(["Grades"], ["Image", "label", "patient"], ROWS[0], ["b.png", "NA", 7], ["c.png", None, 7.0])
    assert read(tmp_path, content) == ROWS
    assert "(sheet 'Sheet'; columns 'Image' as file, 'label', 'patient')" in read_table(tmp_path / "labels.csv")[1]


def test_a_workbook_is_read_as_it_shows_with_formatted_zeros_and_merged_cells(tmp_path):
    def change(book):
        book.active["C2"].number_format = "000"
        book.active.merge_cells("C3:C4")

    rows = ["file", "label", "patient"], ["a.png", "Ödem", 7], ["b.png", "NA", 7], ["c.png"]
    assert read(tmp_path, workbook(*rows, change=change)) == ROWS


def test_two_sheets_or_columns_are_chosen_between_by_the_site(tmp_path):
    def change(book):
        book.copy_worksheet(book.active).title = "Second reading"
        book["Second reading"]["C2"] = "DME"

    content = workbook(["file", "Class", "Diagnosis", "MRN"], ["a.png", "x", "CNV", "07"], change=change)
    with pytest.raises(InputError, match="sheet 'Sheet' and sheet 'Second reading'"):
        read(tmp_path, content)
    columns = {"label": "diagnosis", "patient": "mrn"}
    assert read(tmp_path, content, sheet="second reading", columns=columns) == [("a.png", "DME", "07")]
    with pytest.raises(InputError, match="no column 'MNR'"):
        read(tmp_path, content, sheet="Sheet", columns=columns | {"patient": "MNR"})


@pytest.mark.parametrize(("module", "limit", "value"), [(table, "MAX_ROWS", 3), (sheets, "MAX_BYTES", 20)])
def test_a_table_past_a_limit_is_refused(module, limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(InputError, match="past the limit"):
        read(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\xd0\xcf\x11\xe0", "old .xls"), (workbook(["file", "label"])[:-99], "cut off")],
    ids=["xls", "cut"],
)
def test_a_workbook_that_cannot_be_opened_is_named(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,CNV\n", "no header row"),
        ("file,class,diagnosis\na.png,CNV,DME\n", "'class' and 'diagnosis'"),
        ("Scan,Grade,Eye\na.png,CNV,R\n", "likeliest row is 'Scan', 'Grade', 'Eye'.*'columns'"),
        ("patient,eye,label\n1,1,CNV\n", "row 2: the eye is '1'"),
        ('file,label\n"a.png,CNV\nb.png",DME\n', "row 2: the file's name runs over several lines"),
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


CELLS = st.text("aZé07 ,;\"'", max_size=5).map(lambda text: " ".join(text.split()))


@given(
    st.lists(st.tuples(st.just("a.png"), CELLS, CELLS), min_size=1, max_size=4),
    st.permutations(range(4)),
    st.sampled_from([",", ";", "\t", "|", "xlsx"]),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.sampled_from([[], ["Grades; March, 2024"], ["", ""]]), max_size=3),
)
def test_rows_survive_any_order_of_columns_and_any_titles_and_keep_their_numbers(
    tmp_path_factory, rows, order, separator, ending, titles
):
    cells = [[(*row, "note")[i] for i in order] for row in [(" FILE", "Label ", "Patient_ID"), *rows]]
    if separator == "xlsx":
        content = workbook(*titles, *cells)
    else:
        csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=ending).writerows([*titles, *cells])
        content = text.getvalue().encode()
    folder = tmp_path_factory.mktemp("table")
    assert read(folder, content) == [tuple(cell or None for cell in row) for row in rows]
    assert read_table(folder / "labels.csv")[0][0].number == len(titles) + 2


@given(st.sampled_from([b"", b"file,label\n", b"PK\3\4", b"\xff\xfe"]), st.binary(max_size=40))
def test_arbitrary_bytes_give_rows_or_a_message(tmp_path_factory, start, rest):
    try:
        outcome = read(tmp_path_factory.mktemp("table"), start + rest)
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, list) or "labels.csv" in outcome


def test_frames_and_eyes_may_be_written_in_any_usual_way(tmp_path):
    cells = [("12", "OD"), ("012", "o.d."), ("12,0", "Right eye"), ("1.2E+01", "r"), ("１２", "ＯＤ")]
    read(tmp_path, "\n".join(["file;label;frame;eye", *(f"a;b;{frame};{eye}" for frame, eye in cells)]).encode())
    assert [(row.frame, row.eye) for row in read_table(tmp_path / "labels.csv")[0]] == [(12, "R")] * 5


def test_a_cell_past_the_limit_is_named_briefly_unless_its_column_is_not_in_use(tmp_path):
    long = "a/" * 60_000
    assert read(tmp_path, f"file,label,note\na.png,CNV,{long}\n".encode()) == [("a.png", "CNV", None)]
    with pytest.raises(InputError, match=r"row 3: the cell under 'file' \('[a/]{29}…'\) is past the limit of 1,024"):
        read(tmp_path, f"file,label\na.png,CNV\n{long},CNV\n".encode())
    with pytest.raises(InputError, match="past the limit of 16,384 columns"):
        read(tmp_path, b"file,label" + b",x" * 20_000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("label", ["CNV", "Ödem", "œdème – sévère", "µ", "degeneración húmeda"])
def test_every_usual_encoding_loads(encoding, label, tmp_path):
    assert read(tmp_path, f"file,label\r\na.png,{label}\r\n".encode(encoding))[0][1] == label


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["file,label\na.png,Ödem\n", "备注,file,label\n,a.png,正常\n"])
def test_utf_16_without_a_byte_order_mark_is_refused(encoding, text, tmp_path):
    with pytest.raises(InputError, match="Save it again as UTF-8"):
        read(tmp_path, text.encode(encoding))
